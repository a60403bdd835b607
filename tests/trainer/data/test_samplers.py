import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

from harness import difference, on_ranks
from toy import NOISY, Augmented, Toy, fit, make_samples
from trainer import DistributedBucketSampler, DistributedLengthGroupedSampler, LengthGroupedSampler
from trainer.data.batching import assign_to_rank, split_batch
from trainer.data.samplers import TokenBudgetSampler

pytestmark = pytest.mark.quick
DISTRIBUTED = [DistributedLengthGroupedSampler, DistributedBucketSampler]
some_lengths = st.lists(st.integers(0, 70_000), min_size=1, max_size=120)


@pytest.mark.parametrize("sampler_class", DISTRIBUTED)
@given(some_lengths, st.integers(1, 9), st.integers(1, 4), st.integers(0, 5))
def test_ranks_share_each_sample_once(sampler_class, lengths, size, ranks, epoch):
    samplers = [sampler_class(lengths, size, ranks, rank) for rank in range(ranks)]
    whole = sampler_class(lengths, size * ranks)
    for sampler in (whole, *samplers):
        sampler.set_epoch(epoch)
        assert len(list(sampler)) == len(sampler) == len(whole)
    assert sorted(index for batch in whole for index in batch) == list(range(len(lengths)))
    assert max(lengths[index] for index in next(iter(whole))) == max(lengths)
    assert all(len(batch) == size * ranks for batch in list(whole)[:-1])
    assert list(whole.batches_from(1)) == list(whole)[1:]
    for batch, *shares in zip(whole, *samplers, strict=True):
        assert all(shares) and set(sum(shares, [])) == set(batch)
        assert len(sum(shares, [])) == max(len(batch), ranks)


@pytest.mark.parametrize("sampler_class", [LengthGroupedSampler, *DISTRIBUTED])
def test_in_a_plain_loader_batches_are_tight_and_change_by_epoch(sampler_class):
    lengths = np.random.RandomState(0).lognormal(5.4, 0.6, 8000).clip(1, 512).astype(int)
    sampler = sampler_class(lengths, 32)
    loader = DataLoader(range(8000), batch_sampler=sampler)
    first = [batch.tolist() for batch in loader]
    assert len(first) == len(loader) and first == list(sampler)
    assert lengths.sum() / sum(lengths[batch].max() * len(batch) for batch in first) > 0.98
    sampler.set_epoch(1)
    assert not set(map(frozenset, first)) & set(map(frozenset, sampler))


def own_share():
    torch.distributed.init_process_group("gloo")
    return list(DistributedBucketSampler(range(12), 2))


def test_a_distributed_sampler_finds_its_rank():
    first, second = on_ranks(2, own_share).ok().results
    assert sorted(sum(first + second, [])) == list(range(12))


@given(some_lengths, st.integers(1, 100_000), st.integers(1, 9), st.integers(1, 4))
def test_token_budgets_splitting_and_assigning_lose_nothing(lengths, tokens, size, ranks):
    lengths, everything = np.array(lengths), list(range(len(lengths)))
    batches = list(TokenBudgetSampler(lengths, tokens))
    assert all(len(batch) == 1 or lengths[batch].sum() <= tokens for batch in batches)
    parts = split_batch(everything, size, lengths, tokens)
    assert all(len(each) == 1 or lengths[each].max() * len(each) <= tokens for each in parts)
    assert sorted(sum(batches, [])) == sorted(sum(parts, [])) == everything
    shares = [assign_to_rank(len(parts), rank, ranks) for rank in range(ranks)]
    assert sorted(sum(shares, [])) == list(range(len(shares[0]) * ranks)) and len(
        shares[0]
    ) * ranks >= len(parts)


class ShowsNoise(Toy):
    def training_step(self, model, batch):
        if not self.is_padding:
            print("noise", *batch["noise"].tolist())
        return super().training_step(model, batch)


def test_augmentation_differs_by_sample_and_epoch_but_not_by_workers():
    def drawn(workers):
        output = (
            fit(
                "cpu",
                1,
                f"run{workers}",
                ShowsNoise,
                num_workers=workers,
                sampler="bucket",
                **NOISY,
            )
            .ok()
            .output
        )
        return [
            word
            for line in output.splitlines()
            if line.startswith("noise")
            for word in line.split()[1:]
        ]

    alone = drawn(0)
    assert alone == drawn(2) and len(set(alone)) == 52


class Weighted(Toy):
    def build_sampler(self, dataset):
        return BatchSampler(WeightedRandomSampler(range(1, 27), 26), 8, drop_last=False)


class Generated(Toy):
    def build_dataset(self, split):
        return Augmented(make_samples(26))

    def build_sampler(self, dataset):
        yield from torch.randperm(len(dataset)).split(8)


class OwnGenerator(Toy):
    def build_sampler(self, dataset):
        picks = RandomSampler(dataset, generator=torch.Generator().manual_seed(1))
        return BatchSampler(picks, 8, drop_last=False)


@pytest.mark.parametrize("task", [Weighted, Generated, OwnGenerator])
def test_a_users_sampler_keeps_the_promises(task):
    fit("cpu", 1, "whole", task, **NOISY).ok()
    fit("ddp", 2, "parts", task, stop_at_step=6, **NOISY).ok()
    fit("cpu", 1, "parts", task, **NOISY).ok()
    assert difference("whole", "parts") < 1e-5
