"""One small program of each kind that a trainer can get wrong, and the backends that refuse it."""

import copy
import types

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from programs.compare import BACKENDS, Block, Network, Program
from programs.optimizers import OPTIMIZERS
from trainer import TrainConfig, named_scheduler

GATHERING = ("fsdp", "zero3")


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.1)


class FreezesAndUnfreezes(Program):
    clip = 0.5

    def model(self):
        model = Network()
        model.blocks[1].requires_grad_(False)
        model.last.bias.requires_grad_(False)
        return model

    def optimizer(self, model):
        return adamw(model.parameters())

    def after_step(self, model, optimizer, step):
        if step == 2:
            model.requires_grad_(True)
            model.first.requires_grad_(False)
        if step == 5:
            model.blocks.requires_grad_(False)


class UnfreezesInTheForwardPass(FreezesAndUnfreezes):
    def loss(self, model, batch, step):
        if step == 3:
            model.requires_grad_(True)
        return super().loss(model, batch, step)


class GainsAGroup(FreezesAndUnfreezes):
    def optimizer(self, model):
        return adamw([p for p in model.parameters() if p.requires_grad])

    def after_step(self, model, optimizer, step):
        if step == 2:
            model.blocks[1].requires_grad_(True)
            optimizer.add_param_group({"params": model.blocks[1].parameters(), "lr": 0.01})


class Seldom(Block):
    def __init__(self):
        super().__init__()
        self.seldom = nn.Linear(5, 5)

    def forward(self, x):
        if (chosen := x[:, :1] > 0.9).any():
            x = x + self.seldom(x) * chosen
        return super().forward(x)


class LeavesWeightsUnused(Program):
    def model(self):
        return Network(Seldom)

    def optimizer(self, model):
        return adamw(model.parameters())

    def loss(self, model, batch, step):
        hidden = model.blocks[0](model.first(batch["x"]))
        hidden = model.blocks[1](hidden) if step % 2 else hidden
        return (model.last(hidden)[:, 0] - batch["y"]).square().mean()


class Folding(Block):
    def __init__(self):
        super().__init__()
        self.delta, self.is_folded = nn.Parameter(torch.full((5, 5), 0.1)), False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.linear.weight.data += -self.delta.data if mode else self.delta.data
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return x + (self.linear(x) + (0 if self.is_folded else x @ self.delta.T)).tanh()


class FoldsWeightsForEvaluation(Program):
    def model(self):
        return Network(Folding)


class GrowsBuffers(Program):
    def model(self):
        model = Network()
        model.register_buffer("anchor", None)
        model.register_buffer("history", torch.zeros(0))
        return model

    def loss(self, model, batch, step):
        if model.anchor is None and step > 1:
            model.anchor = model.blocks[0].linear.bias.detach().clone()
        pull = 0 if model.anchor is None else (model.first.bias - model.anchor).square().sum()
        return super().loss(model, batch, step) + pull * (1 + model.history.sum())

    def after_step(self, model, optimizer, step):
        model.history = torch.cat([model.history, model.last.bias.detach().abs()])
        if step == 3:
            model.first.register_buffer("late", torch.arange(3))


class WritesBetweenSteps(Program):
    def model(self):
        self.first_block = (model := Network()).blocks[0].linear.weight
        return model

    def after_step(self, model, optimizer, step):
        with torch.no_grad():
            model.last.weight.clamp_(-0.2, 0.2)
            model.first.weight[2] = 0
            self.first_block.mul_(torch.eye(5) + 0.5)
        model.first.bias.data = model.first.bias.data / model.first.bias.data.norm()
        model.blocks[1].linear.bias.data[3:].zero_()


class WithTeacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = Network()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data = 0.6 * slow.data + 0.4 * fast.data

    def forward(self, x):
        return self.student(x) + 0.5 * self.teacher(x)


class TeacherFollowsAfterAStep(Program):
    def model(self):
        return WithTeacher()

    def after_step(self, model, optimizer, step):
        model.follow()


class TeacherFollowsInTheForwardPass(Program):
    refused_by, words = GATHERING, "on_step_end"

    def model(self):
        return WithTeacher()

    def loss(self, model, batch, step):
        model.follow()
        return super().loss(model, batch, step)


class BeginsToClampInTheForwardPass(Program):
    refused_by, words = GATHERING, "last.weight"

    def loss(self, model, batch, step):
        if step > 1:
            model.last.weight.data.clamp_(-0.2, 0.2)
        return super().loss(model, batch, step)


class BeginsToClampLate(BeginsToClampInTheForwardPass):
    steps, stop_at = 17, None

    def loss(self, model, batch, step):
        return super().loss(model, batch, step - 14)


class BeginsToDecayLate(BeginsToClampLate):
    refused_by = BACKENDS

    def loss(self, model, batch, step):
        model.last.weight.data.mul_(0.9 if step > 15 else 1)
        return self.errors(model, batch).mean()


class WritesWhatTheBatchHolds(Program):
    refused_by, words = BACKENDS, "last.bias"

    def loss(self, model, batch, step):
        model.last.bias.data.copy_(batch["y"].mean())
        return super().loss(model, batch, step)


class Looking(Network):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(12, 3, **options)

    def forward(self, x):
        return super().forward(x + self.table((x[:, 0] * 100).long() % 12))


class RenormalisesRows(Program):
    refused_by, words = GATHERING, "table.weight"

    def model(self):
        return Looking(max_norm=1.0)


class ReadsRowsThatOtherSamplesRenormalise(RenormalisesRows):
    refused_by = BACKENDS

    def loss(self, model, batch, step):
        return super().loss(model, batch, step) + 0.1 * model.table.weight.square().sum()


class HasSparseGradients(Program):
    refused_by, words = ("fsdp", "zero0", "zero1", "zero2", "zero3"), "table.weight"

    def model(self):
        return Looking(sparse=True)

    def optimizer(self, model):
        return torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.3)


class EditsGradients(Program):
    clip = 1.0

    def before_update(self, model, step):
        model.first.weight.grad[1:] = 0
        model.last.bias.grad = None
        model.blocks[0].linear.bias.grad = model.blocks[1].linear.bias.grad.flip(0)
        nn.utils.clip_grad_norm_(model.blocks.parameters(), 0.3)


class HooksGradients(Program):
    def model(self):
        def halve(parameter):
            parameter.grad.sub_(parameter.grad.max() / 2)

        model = Network()
        model.blocks[0].linear.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        model.last.weight.register_post_accumulate_grad_hook(halve)
        return model

    def loss(self, model, batch, step):
        (output := model(batch["x"])).register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return (output - batch["y"]).square().mean()


class HooksABlockWithItsOwnWeights(Program):
    def model(self):
        block = (model := Network()).blocks[0]
        block.register_forward_pre_hook(lambda block, inputs: inputs[0] + block.linear.bias)
        block.register_forward_hook(lambda block, _, output: output * block.linear.bias)
        return model


class ClampsInABlocksHook(Program):
    refused_by, words = GATHERING, "blocks.0.linear.bias"

    def model(self):
        def clamp(block, _):
            block.linear.bias.data.clamp_(-0.1, 0.1)

        (model := Network()).blocks[0].register_forward_pre_hook(clamp)
        return model


class DetachesABlock(Program):
    def errors(self, model, batch):
        hidden = model.first(batch["x"])
        hidden = model.blocks[1](hidden + model.blocks[0](hidden).detach())
        return (model.last(hidden)[:, 0] - batch["y"]).square()


class HasAnEmptyParameter(Program):
    def model(self):
        (model := Network()).prompt = nn.Parameter(torch.zeros(0, 5))
        return model

    def loss(self, model, batch, step):
        return super().loss(model, batch, step) + model.prompt.sum()


class PenalisesAllWeights(Program):
    def loss(self, model, batch, step):
        penalty = sum(parameter.abs().sum() for parameter in model.parameters())
        return super().loss(model, batch, step) + 0.05 * penalty


class TakesGradientsOfItsOwn(Program):
    refused_by, words = GATHERING, "--blocks none"

    def errors(self, model, batch):
        with torch.enable_grad():
            output = model(x := batch["x"].clone().requires_grad_())
            (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return (output - batch["y"]).square() + gradient.square().sum(1)


class TakesGradientsWithoutBlocks(TakesGradientsOfItsOwn):
    refused_by, flags = (), {"blocks": ["none"]}


class Layerwise(torch.optim.SGD):
    """Whole-tensor norms, and state in its groups, an attribute and its constructor."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.03, momentum=0.5)
        self.calls = 0
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["origin"] = parameter.detach().clone()

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["pace"] = group.get("pace", 1.0) * 0.9 + 0.01 * self.calls
            for p in group["params"]:
                p.grad.mul_(group["pace"] * p.norm() / p.grad.norm())
                p.grad.add_(p - self.state[p]["origin"])
        super().step()


class StepsWholeTensors(Program):
    clip = 0.5

    def optimizer(self, model):
        return Layerwise(model.parameters())


class GivesAFrozenWeightAGradient(Program):
    def model(self):
        (model := Network()).first.bias.requires_grad_(False)
        return model

    def optimizer(self, model):
        return OPTIMIZERS["lars"](model.parameters())

    def before_update(self, model, step):
        model.first.bias.grad = model.blocks[0].linear.bias.grad.clone()


class MakesStateForANewGroup(GainsAGroup):
    def optimizer(self, model):
        return OPTIMIZERS["elementwise"]([p for p in model.parameters() if p.requires_grad])

    def after_step(self, model, optimizer, step):
        super().after_step(model, optimizer, step)
        model.blocks[1].linear.bias.data.mul_(0.9)


class UsesMuon(Program):
    def optimizer(self, model):
        return torch.optim.Muon([model.first.weight, model.blocks[0].linear.weight], lr=1e-4)


class EditsTheRate(Program):
    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def after_step(self, model, optimizer, step):
        if step == 2:
            optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.param_groups[0]["weight_decay"] = 0.3


class Recomputing(Network):
    order = (0, 1)

    def forward(self, x):
        x = self.first(x)
        for block in (self.blocks[number] for number in self.order):
            x = checkpoint(block, x, use_reentrant=True) if self.training else block(x)
        return self.last(x)[:, 0]


class RecomputesReentrantly(Program):
    def model(self):
        return Recomputing()


class RecomputesOneBlockTwice(Program):
    refused_by, words = ("fsdp", "zero2", "zero3"), "use_reentrant=False"

    def model(self):
        model = Recomputing()
        model.order = (0, 0, 1)
        return model


class HooksARepeatedGradient(RecomputesOneBlockTwice):
    refused_by = BACKENDS

    def model(self):
        model = super().model()
        model.blocks[0].linear.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return model


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum(0)


class Scaling(Block):
    def forward(self, x):
        return x + Scaled.apply(x @ self.linear.weight, self.linear.bias)


class RecomputesItsOwnFunction(Program):
    flags = {"activation_checkpointing": True}

    def model(self):
        return Network(Scaling)


class Boxing(Block):
    def forward(self, x):
        x = x.parts["hidden"][0] if isinstance(x, types.SimpleNamespace) else x
        return types.SimpleNamespace(parts={"hidden": (super().forward(x), None)})


class ReturnsContainers(Program):
    def model(self):
        return Network(Boxing)

    def errors(self, model, batch):
        box = model.blocks[1](model.blocks[0](model.first(batch["x"])))
        return (model.last(box.parts["hidden"][0])[:, 0] - batch["y"]).square()


class Fourier(Block):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.register_buffer("links", torch.eye(5).roll(1, 1).to_sparse())

    def forward(self, x):
        mixed = torch.fft.irfft(torch.fft.rfft(x) * self.modes, 5) + (self.links @ x.T).T
        return super().forward(x) + 0.1 * mixed


class HasComplexAndSparseTensors(Program):
    clip = 1.0

    def model(self):
        return Network(Fourier)


class Flattening(nn.GRU):
    """What cuDNN does to a recurrent layer's weights on a GPU."""

    @torch.no_grad()
    def flatten_parameters(self):
        weights = self._flat_weights
        if all(type(weight) is nn.Parameter and weight.numel() for weight in weights):
            buffer, at = nn.utils.parameters_to_vector(weights), 0
            for weight in weights:
                weight.set_(buffer[at : (at := at + weight.numel())].view(weight.shape))


class Recurrent(Block):
    flattens_each_time = False

    def __init__(self):
        super().__init__()
        self.memory = Flattening(5, 5)

    def forward(self, x):
        if self.flattens_each_time:
            self.memory.flatten_parameters()
        return super().forward(self.memory(x[None])[0][0])


class FlattensRecurrentWeights(Program):
    def model(self):
        model = Network(Recurrent)
        model.blocks[1].flattens_each_time = True
        model.first = nn.Sequential(model.first, Recurrent())
        return model


class WorksThroughTheOptimizer(Program):
    def optimizer(self, model):
        self.held = super().optimizer(model)
        return self.held

    def before_update(self, model, step):
        nn.utils.clip_grad_norm_(self.held.param_groups[0]["params"], 0.3)

    def after_step(self, model, optimizer, step):
        optimizer.state.pop(model.blocks[0].linear.weight)
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.mul_(0.95)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.param_groups, self.calls, self.slow = inner, inner.param_groups, 0, None

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.calls += 1
        weights = self.param_groups[0]["params"]
        self.slow = self.slow or [weight.clone() for weight in weights]
        for slow, weight in zip(self.slow, weights, strict=True) if self.calls % 3 == 0 else ():
            weight.copy_(slow.lerp_(weight, 0.5))


class WrapsAnOptimizer(Program):
    def optimizer(self, model):
        return Lookahead(adamw(model.parameters()))


class FlipsSignsInTheForwardPass(Program):
    refused_by, words = GATHERING, "last.weight"

    def loss(self, model, batch, step):
        model.last.weight.data.abs_()
        return super().loss(model, batch, step)


class CopiesTheModel(Program):
    stop_at, flags = None, {"activation_checkpointing": True}

    def after_step(self, model, optimizer, step):
        if step == 1:
            self.average = torch.optim.swa_utils.AveragedModel(model)
        self.average.update_parameters(model)
        model.last.bias.data.copy_(self.average(torch.ones(1, 3)).detach())
        if step == 3:
            model.load_state_dict(self.average.module.state_dict())


class Reinitialises(Program):
    def after_step(self, model, optimizer, step):
        nn.init.orthogonal_(model.first.weight, generator=torch.Generator().manual_seed(step))


class KeepsAViewOfAWeight(Program):
    refused_by, words, stop_at = GATHERING, "first.weight", None

    def after_step(self, model, optimizer, step):
        if step == 1:
            self.view = model.first.weight.data
        self.view.mul_(0.9)


class PrunesForAWhile(Program):
    refused_by, words, stop_at = GATHERING, "prune.identity", 5

    def after_step(self, model, optimizer, step):
        if step == 2:
            prune.l1_unstructured(model.blocks[0].linear, "weight", 0.4)
        if step == 4:
            prune.remove(model.blocks[0].linear, "weight")


class RunsBackwardInACallback(Program):
    refused_by, words = ("zero2", "zero3"), "torch.autograd.grad"

    def after_step(self, model, optimizer, step):
        model(torch.ones(1, 3)).sum().backward()
        model.first.weight.data.sub_(0.01 * model.first.weight.grad.square())
        model.zero_grad()


class HasSpectralNorms(Program):
    def model(self):
        model = Network()
        nn.utils.parametrizations.spectral_norm(model.first, n_power_iterations=1)
        nn.utils.spectral_norm(model.blocks[0].linear)
        return model


class IsLazy(Program):
    refused_by, words = BACKENDS, "last.weight belongs to a lazy module"

    def model(self):
        model = Network()
        model.last = nn.LazyLinear(1)
        return model


class ReplacesAParameter(Program):
    refused_by, words = BACKENDS, "last.bias was replaced"

    def after_step(self, model, optimizer, step):
        model.last.bias = nn.Parameter(torch.zeros(1))


class SharesMemory(Program):
    refused_by, words = ("fsdp", "zero1", "zero2", "zero3"), "share memory"

    def model(self):
        model = Network()
        model.blocks[1].linear.weight.data = model.blocks[0].linear.weight.data
        return model


class SetsTheRateByHand(Program):
    def scheduler(self, optimizer):
        return named_scheduler(optimizer, self.steps, TrainConfig())  # the default

    def after_step(self, model, optimizer, step):
        if step == 2:
            optimizer.param_groups[0]["lr"] *= 0.1
        assert step < 2 or optimizer.param_groups[0]["lr"] < 0.01


class AppendsToAGroup(GainsAGroup):
    def after_step(self, model, optimizer, step):
        if step == 2:
            model.blocks[1].requires_grad_(True)
            optimizer.param_groups[0]["params"].extend(model.blocks[1].parameters())


class WrapsTheStep(Program):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        plain_step = optimizer.step

        def step():
            for weight in optimizer.param_groups[0]["params"]:
                weight.grad /= weight.grad.norm()
            plain_step()

        optimizer.step = step
        return optimizer


class KeepsAReference(Program):
    refused_by, words = ("fsdp",), "last.weight through a reference"

    def model(self):
        model = Network()
        self.decayed = [model.last.weight]
        return model

    def loss(self, model, batch, step):
        return super().loss(model, batch, step) + sum(w.square().sum() for w in self.decayed)


class SwapsDataAndBack(Program):
    refused_by, words = ("zero1", "zero2"), "last.weight was given other `.data`"
    stop_at = None

    def after_step(self, model, optimizer, step):
        weight = model.last.weight
        if step == 2:
            self.backup, weight.data = weight.data, torch.ones(1, 5)
        if step == 4:
            weight.data = self.backup


class ReentersSeldomWeights(LeavesWeightsUnused):
    class Reenters(Network):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=True) if self.training else block(x)
            return self.last(x)[:, 0]

    def model(self):
        return self.Reenters(Seldom)


class PenalisesARecomputedGradient(Program):
    refused_by, words = GATHERING, "a gradient of its own"
    flags = {"activation_checkpointing": True}

    def loss(self, model, batch, step):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return super().loss(model, batch, step) + slope.square().mean()


PROGRAMS = {
    name: value
    for name, value in list(globals().items())
    if isinstance(value, type) and issubclass(value, Program) and value is not Program
}
