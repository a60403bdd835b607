"""Ways of training, each written twice: as a `train_batch`, and for a plain whole-batch loop."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

import trainer
from programs.compare import Block

SAMPLES, BATCH, STEPS, CLIP = 16, 7, 6, 0.8


def tower(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 5), Block(), Block(), nn.Linear(5, outputs))


def sgd(module, rate=0.1):
    return torch.optim.SGD(module.parameters(), rate, momentum=0.5, weight_decay=0.1)


class Sorted(list):
    """With `lengths`, micro-batches are not in the sampler's order."""

    lengths = [index * 7 % 5 + 1 for index in range(SAMPLES)]


class Way(trainer.Trainer):
    flags = {}

    def build_dataset(self, split):
        rows = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(1))
        samples = Sorted({"id": n, "x": x, "y": x.prod() + x[0]} for n, x in enumerate(rows))
        return samples if split == "train" else None

    def build_optimizer(self, model):
        return sgd(model)

    def build_scheduler(self, optimizer, total_steps):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class Plain(Way, trainer.CPUTrainer):
    """Only so that a way can be made. The plain loop calls nothing of the library's."""


def in_a_plain_loop(way):
    task = type("Plain", (way, Plain), {})()
    torch.manual_seed(0)
    model, samples = task.build_model(), task.build_dataset("train")
    optimizers = task.build_optimizer(model)
    optimizers = optimizers if isinstance(optimizers, dict) else {None: optimizers}
    schedulers = {name: task.build_scheduler(each, STEPS) for name, each in optimizers.items()}

    def held(name):
        return [p for group in optimizers[name].param_groups for p in group["params"]]

    def update(name=None, loss=None):
        if loss is not None:
            loss.backward(inputs=held(name))
        nn.utils.clip_grad_norm_(held(name), CLIP)
        optimizers[name].step()
        optimizers[name].zero_grad()
        updated.add(name)

    starts = 2 * list(range(0, SAMPLES, BATCH))
    for number, start in enumerate(starts, 1):
        updated = set()
        task.plain_step(model, default_collate(samples[start : start + BATCH]), update, number)
        for name in updated:
            schedulers[name].step()
    return model.state_dict()


class Gan(Way):
    """Two critic updates in each step, and one of the generator's in every second."""

    def build_model(self):
        return nn.ModuleDict({"generator": tower(1, 3), "critic": tower(3, 1)})

    def build_optimizer(self, model):
        return {"critic": sgd(model.critic), "generator": sgd(model.generator, 0.2)}

    def critic_loss(self, model, batch):
        fake = model.generator(batch["y"][:, None])  # not detached, on purpose
        return (F.softplus(model.critic(fake)) + F.softplus(-model.critic(batch["x"]))).mean()

    def generator_loss(self, model, batch):
        return F.softplus(-model.critic(model.generator(batch["y"][:, None]))).mean()

    def train_batch(self, step):
        for _ in range(2):
            step.backward(self.critic_loss, optimizer="critic")
            assert step.update("critic") is True
        if self.step % 2 == 0:
            step.backward(self.generator_loss, optimizer="generator")
            step.update("generator")

    def plain_step(self, model, batch, update, number):
        for _ in range(2):
            update("critic", self.critic_loss(model, batch))
        if number % 2 == 0:
            update("generator", self.generator_loss(model, batch))


class SimultaneousGan(Gan):
    """One optimizer's gradients wait through the other's passes and update."""

    def train_batch(self, step):
        step.backward(self.critic_loss, optimizer="critic")
        step.backward(self.generator_loss, optimizer="generator")
        step.backward(self.critic_loss, optimizer="critic")
        step.update("generator")
        step.gather(lambda model, batch: model.critic(batch["x"]))
        step.update("critic")

    def plain_step(self, model, batch, update, number):
        (2 * self.critic_loss(model, batch)).backward(inputs=list(model.critic.parameters()))
        update("generator", self.generator_loss(model, batch))
        update("critic")


class DropsOneUpdate(Gan):
    def generator_loss(self, model, batch):
        is_bad = self.step == 4 and 1 in batch["id"]  # on one rank alone
        return super().generator_loss(model, batch) * (float("nan") if is_bad else 1)

    def plain_step(self, model, batch, update, number):
        super().plain_step(model, batch, update, 1 if number == 4 else number)


class TwoOptimizersOneLoss(Gan):
    train_batch = trainer.Trainer.train_batch

    def build_optimizer(self, model):
        return {
            "a": sgd(model.critic),
            "b": torch.optim.Adagrad(model.generator.parameters(), eps=1),
        }

    def training_step(self, model, batch):
        return self.critic_loss(model, batch)

    def plain_step(self, model, batch, update, number):
        self.critic_loss(model, batch).backward()
        update("a")
        update("b")


class Contrastive(Way):
    """The loss has weights and a buffer of its own, and sees the samples' order."""

    def build_model(self):
        model = nn.ModuleDict({"left": tower(3, 4), "right": tower(1, 4), "head": nn.Linear(4, 4)})
        model.scale, model.unused = nn.Parameter(torch.tensor(1.5)), nn.Linear(3, 1)
        model.register_buffer("centre", torch.zeros(4))
        return model

    def encode(self, model, batch):
        left, right = model.left(batch["x"]) - model.centre, model.right(batch["y"][:, None])
        return {"left": left, "right": right, "id": batch["id"], "idle": model.unused(batch["x"])}

    def joint_loss(self, model, outputs):
        assert outputs["id"].diff().eq(1).all()
        model.centre = torch.lerp(model.centre, outputs["left"].detach().mean(0), 0.5)
        logits = model.head(outputs["left"]) @ outputs["right"].T * model.scale
        return F.cross_entropy(logits, torch.arange(len(logits)))

    def train_batch(self, step):
        step.backward_joint(self.encode, self.joint_loss)
        step.update()

    def plain_step(self, model, batch, update, number):
        update(None, self.joint_loss(model, self.encode(model, batch)))


class JointForOneOptimizer(Contrastive):
    def build_optimizer(self, model):
        return {"left": sgd(model.left), "right": sgd(model.right)}

    def right_loss(self, model, batch):
        return model.right(batch["y"][:, None]).square().mean()

    def train_batch(self, step):
        step.backward(self.right_loss, "right")
        step.backward_joint(self.encode, self.joint_loss, "left")
        step.update()

    def plain_step(self, model, batch, update, number):
        right_loss = self.right_loss(model, batch)
        update("left", self.joint_loss(model, self.encode(model, batch)))
        update("right", right_loss)


class SelfTraining(Way):
    """Trains on a number of samples that the model's own outputs decide."""

    def build_model(self):
        return tower(3, 1)

    def predictions(self, model, batch):
        return {"x": batch["x"], "y": model(batch["x"])[:, 0], "name": [*map(str, batch["id"])]}

    def new_samples(self, outputs):
        assert not outputs["y"].requires_grad and len(outputs["name"]) == len(outputs["y"])
        pairs = enumerate(zip(outputs["x"], outputs["y"], strict=True))
        return [{"z": x, "y": y + n} for n, (x, y) in pairs for _ in range(1 + (y > 0))]

    def loss_weight(self, batch):
        return len(batch["z"])  # which the dataset's own batches do not have

    def training_step(self, model, batch):
        return (model(batch["z"])[:, 0] - batch["y"]).square().mean()

    def train_batch(self, step):
        step.with_samples(self.new_samples(step.gather(self.predictions))).backward(
            self.training_step
        )
        step.update()

    def plain_step(self, model, batch, update, number):
        with torch.no_grad():
            samples = self.new_samples(self.predictions(model, batch))
        update(None, self.training_step(model, default_collate(samples)))


class TwoDenominators(Way):
    """Some micro-batches, and each epoch's last batch, have nothing for the rare term."""

    def build_model(self):
        return nn.ModuleDict({"trunk": tower(3, 2), "rare": nn.Linear(2, 1)})

    def loss_weight(self, batch):
        return {"common": (batch["id"] % 4 > 0).sum(), "rare": (batch["id"] % 6 == 1).sum()}

    def training_step(self, model, batch):
        hidden = model.trunk(batch["x"])
        errors = (hidden[:, 0] - batch["y"]).square()[batch["id"] % 4 > 0]
        return {"common": errors.mean(), "rare": model.rare(hidden)[batch["id"] % 6 == 1].mean()}

    def plain_step(self, model, batch, update, number):
        terms = self.training_step(model, batch).values()
        sum(term for term in terms if not term.isnan()).backward()
        update()


class SyncsBatchNorm(Way):
    flags = {"sync_batch_norm": True, "micro_batch_size": None}

    class NormThenTanh(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).tanh()

    def build_model(self):
        image = [nn.Unflatten(1, (2, 3, 1)), nn.BatchNorm2d(2, momentum=None), nn.Flatten()]
        return nn.Sequential(tower(3, 6), *image, self.NormThenTanh(6, 0.1), tower(6, 1))

    def training_step(self, model, batch):
        return (model(batch["x"])[:, 0] - batch["y"]).square().mean()

    def plain_step(self, model, batch, update, number):
        update(None, self.training_step(model, batch))


class JointWithSyncedBatchNorm(Contrastive):
    flags = SyncsBatchNorm.flags

    def build_model(self):
        model = super().build_model()
        model.left.insert(1, nn.BatchNorm1d(5, 0.1))
        model.head = nn.Sequential(model.head, nn.BatchNorm1d(4, 0.1))
        model.right[0] = nn.utils.parametrizations.spectral_norm(model.right[0])
        return model


WAYS = [Gan, SimultaneousGan, DropsOneUpdate, TwoOptimizersOneLoss, Contrastive]
WAYS += [JointForOneOptimizer, SelfTraining, TwoDenominators]
WAYS += [SyncsBatchNorm, JointWithSyncedBatchNorm]
