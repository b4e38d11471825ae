"""Kernels with one planted bug each. `planted` says which case must catch it, and how."""

import ctypes
import time
from dataclasses import replace

import torch
from torch.nn import functional

from northbridge.backend import Draws, PackedWeight, StandInDevice
from northbridge.reference.adapters import ReferenceAdapter
from northbridge.reference.attention import ReferenceAttention
from northbridge.reference.encoder import ReferenceEncoderAttention
from northbridge.reference.latent import ReferenceIndexer, ReferenceLatentAttention
from northbridge.reference.linear import ReferenceLinear, ReferenceMoE
from northbridge.reference.ops import ReferenceGatedActivation, ReferenceNorm, ReferenceRotary
from northbridge.reference.recurrent import (
    ReferenceConvolution,
    ReferenceDeltaNet,
    ReferenceStateSpace,
)
from northbridge.reference.routing import ReferenceRouting
from northbridge.reference.sampling import ReferenceSampling
from tests.support import blind_kernels

WRONG = "times its tolerance"
ODDS = "do not follow the odds"
NAN = "NaN or infinite"
BUGS = {}
"""A case's id -> its subject and a part of the failure's text."""


def planted(case, message, device="planted"):
    def register(subject):
        subject.name, subject.devices, subject.priority = subject.__name__, (device,), 1
        BUGS[f"{subject.interface}/{subject.name}/{case}"] = subject, message
        return subject

    return register


def with_spec(base, **changes):
    """A kernel that computes for another spec than the one that it was given."""

    class Changed(base):
        def run(self, *inputs):
            asked = self.spec
            self.spec = replace(asked, **{n: change(asked) for n, change in changes.items()})
            try:
                return super().run(*inputs)
            finally:
                self.spec = asked

    return Changed


@planted("window-100", WRONG)
class WindowOneShort(with_spec(ReferenceAttention, window=lambda spec: spec.window - 1)): ...


@planted("cache-int4_per_token_head-window", WRONG)
class WindowOneLongUnderInt4(with_spec(ReferenceAttention, window=lambda s: s.window + 1)): ...


@planted("chunks-of-48", WRONG)
class SlidesItsChunks(with_spec(ReferenceAttention, chunked=lambda spec: False)): ...


@planted("sinks", WRONG)
class ScalesItsSinks(ReferenceAttention):
    def load_sinks(self, sinks):
        super().load_sinks(sinks * self.spec.scale)


@planted("long-sinks", WRONG)
class CountsASinkForEachSplit(ReferenceAttention):
    def load_sinks(self, sinks):
        super().load_sinks(sinks + 0.693)


@planted("large-scores-soft-cap", WRONG)
class NoSoftCap(with_spec(ReferenceAttention, soft_cap=lambda spec: None)): ...


@planted("scale-1", WRONG)
class UsualScale(with_spec(ReferenceAttention, scale=lambda spec: spec.head_size**-0.5)): ...


@planted("heads-9-on-3", WRONG)
class HeadsGroupedByRemainder(ReferenceAttention):
    def run(self, q, k, v, cache, step):
        dealt = q.unflatten(1, (-1, self.spec.kv_heads)).transpose(1, 2).flatten(1, 2)
        result = super().run(dealt, k, v, cache, step).unflatten(1, (self.spec.kv_heads, -1))
        return result.transpose(1, 2).flatten(1, 2)


@planted("bfloat16", "did not write")
class StalePageAfterDecode(ReferenceAttention):
    """A decode uses its new token, but leaves the page as it was."""

    def run(self, q, k, v, cache, step):
        written = step.slots[: step.decodes]
        before = {name: tensor.flatten(0, 1)[written] for name, tensor in cache.items()}
        result = super().run(q, k, v, cache, step)
        for name, tensor in cache.items():
            tensor.flatten(0, 1)[written] = before[name]
        return result


@planted("page-size-8", "values stand out")
class PagesTakenAsConsecutive(ReferenceAttention):
    def prepare(self, batch):
        table = batch.page_table
        following = torch.arange(table.shape[1], device=table.device, dtype=torch.int32)
        return replace(batch, page_table=(table[:, :1] + following).minimum(table.max()))


@planted("float16", NAN)
class MasksByMultiplying(ReferenceAttention):
    """Reads the whole last page, and gives what lies past the end a weight of zero."""

    def run(self, q, k, v, cache, step):
        result = super().run(q, k, v, cache, step)
        page = step.slots[-1:] // self.spec.page_size
        return result + 0 * cache["v.data"][page].sum()


@planted("float32", "which got no new token")
class ClearsTheNextPage(ReferenceAttention):
    def run(self, q, k, v, cache, step):
        result = super().run(q, k, v, cache, step)
        cache["k.data"][(step.slots // self.spec.page_size + 1) % len(cache["k.data"])] = 0
        return result


@planted("beyond-2-31", "did not write")
class OffsetsOf31Bits(ReferenceAttention):
    def prepare(self, batch):
        spec = self.spec
        pages = 2**31 // (spec.page_size * spec.kv_heads * spec.head_size)
        slots = batch.slots % (pages * spec.page_size)
        return replace(batch, page_table=batch.page_table % pages, slots=slots)


@planted("bfloat16", "on other pages, in the same buffers")
class CachesItsTableByShapeAndLengths(ReferenceAttention):
    last = None, None

    def prepare(self, batch):
        key = batch.page_table.shape, batch.host_lengths
        if key != self.last[0]:
            self.last = key, batch.page_table.clone()
        return replace(batch, page_table=self.last[1])


@planted("context-past-2-16-window", "a prefill (cached+new tokens: 66176+16)")
class LengthsSaturateAt15Bits(ReferenceAttention):
    def prepare(self, batch):
        return replace(batch, host_lengths=[min(length, 32767) for length in batch.host_lengths])


class FromTheHost(ReferenceAttention):
    capturable = True

    def prepare(self, batch):
        starts, lengths = batch.query_starts.tolist(), batch.lengths.tolist()
        return replace(batch, host_query_starts=starts, host_lengths=lengths)


@planted("float16", "not permitted while a step is being captured")
class ReadsLengthsInCapture(FromTheHost): ...


@planted("float16", "a replay with")
class LengthsFrozenInCapture(FromTheHost):
    def prepare(self, batch):
        starts, lengths = (
            StandInDevice.backing(t).tolist() for t in (batch.query_starts, batch.lengths)
        )
        return replace(batch, host_query_starts=starts, host_lengths=lengths)


class ChangedWeight(ReferenceLinear):
    def run(self, x):
        return functional.linear(x, self.changed(self.weight).dequantize().to(x.dtype), self.bias)


@planted("int8-g32-zeros", WRONG)
class DroppedZeroPoint(ChangedWeight):
    def changed(self, weight):
        return replace(weight, zeros=None)


@planted("int4-g32", WRONG)
class SwappedNibbles(ChangedWeight):
    def changed(self, weight):
        return replace(weight, data=weight.data << 4 | weight.data >> 4)


@planted("nvfp4", WRONG)
class OneGlobalScale(ChangedWeight):
    def changed(self, weight):
        return replace(weight, row_scales=weight.row_scales[:1].expand(weight.rows))


@planted("int4-act-order", WRONG)
class ActOrderIgnored(ChangedWeight):
    def changed(self, weight):
        return replace(weight, group_index=weight.group_index.sort().values)


@planted("fp8_e4m3-g128", WRONG)
class ShortLastGroupBorrowsAScale(ChangedWeight):
    def changed(self, weight):
        return replace(
            weight, scales=torch.cat([weight.scales[:, :-1], weight.scales[:, -2:-1]], 1)
        )


@planted("dense-float32", WRONG)
class TensorFloat32(ReferenceLinear):
    def run(self, x):
        return super().run(x.half().float())


@planted("dense-token-counts", "past the end of a")
class WritesPastItsResult(ReferenceLinear):
    """Stores whole tiles of 16 rows."""

    def run(self, x):
        result = x.new_empty((len(x), self.spec.outputs)).copy_(super().run(x))
        end = result.storage_offset() + result.numel()
        if len(x) % 16:
            result.as_strided((4,), (1,), end).zero_()
        return result


@planted("dense-token-counts", NAN)
class SkipsRowsPastTheFirstTile(ReferenceLinear):
    def run(self, x):
        result = x.new_empty((len(x), self.spec.outputs))
        result[:128] = super().run(x[:128])
        return result


@planted("dense-token-counts", "overwrote an earlier result")
class ReusesItsResult(ReferenceLinear):
    def run(self, x):
        result = super().run(x)
        return self.__dict__.setdefault(len(x), result).copy_(result)


@planted("dense-unaligned", "accepted the case and then raised")
class AcceptsWhatItCannotDo(ReferenceLinear):
    def run(self, x):
        return super().run(x.unflatten(1, (-1, 16)).flatten(1))


@planted("int8", "weight_layout says")
class KeepsADenseCopy(ReferenceLinear):
    def load(self, weight, bias):
        super().load(weight, bias)
        self.dense = weight.dequantize()


@planted("dense", "must set repacks")
class RepacksUnannounced(ReferenceLinear):
    def load(self, weight, bias):
        super().load(weight.map(torch.clone), bias)


@planted("int8-token-counts", "workspace_bytes says 0")
class UnstatedWorkspace(ReferenceLinear):
    @classmethod
    def workspace_bytes(cls, spec, hardware, tokens):
        return 0

    def run(self, x):
        split_sums = super().run(x).float().repeat(16, 1, 1)
        return split_sums.mean(0).to(x.dtype)


@planted("int8", "rows: the error")
class RowsWithoutScales(ReferenceLinear):
    gives_rows = True

    def rows(self, indices):
        return self.weight.data[indices].to(getattr(torch, self.spec.dtype))


@planted("dense", "SIGSEGV")
class Crashes(ReferenceLinear):
    def run(self, x):
        ctypes.string_at(0)


@planted("dense", "it hung", device="hanging")
class Hangs(ReferenceLinear):
    def run(self, x):
        time.sleep(1000)


@planted("int8", "accepted the case and then raised")
class LeavesAStickyError(ReferenceLinear):
    """As after an illegal address, every later call on the device fails in this process."""

    def run(self, x):
        StandInDevice.synchronize = lambda device: 1 / 0
        return super().run(x)


@planted("passes-a-case", "declined every case")
class DeclinesEverything(ReferenceLinear):
    @classmethod
    def check(cls, spec, hardware):
        return ["is shy"]


@planted("dense", WRONG)
class SwappedGateAndUp(ReferenceMoE):
    def load(self, gate, up, down):
        super().load(up, gate, down)


@planted("dense", WRONG)
class RenormalizesWeights(ReferenceMoE):
    def run(self, x, ids, weights):
        return super().run(x, ids, weights / weights.sum(1, keepdim=True))


@planted("every-expert", WRONG)
class CollectsExpertsBackwards(ReferenceMoE):
    loads_by_expert = repacks = True

    def load(self, *matrices):
        self.loaded = [matrices, *getattr(self, "loaded", [])]
        if len(self.loaded) == self.spec.experts:
            columns = zip(*self.__dict__.pop("loaded"), strict=True)
            super().load(*(PackedWeight.stack([m.expert(0) for m in column]) for column in columns))


@planted("empty-experts", NAN)
class RunsEmptyExperts(ReferenceMoE):
    def run(self, x, ids, weights):
        return super().run(x, ids, weights) + 0 * self.down.data.sum((0, 2))


@planted("dense-token-counts", WRONG)
class DropsTokensOverCapacity(ReferenceMoE):
    def run(self, x, ids, weights):
        place = (ids[:, None, :, None] == ids[None, :, None, :]).any(3).cumsum(1).diagonal().T
        return super().run(x, ids, weights * (place <= 64))


@planted("relu2", WRONG)
class SquaresNegatives(ReferenceMoE):
    def _expert(self, expert, x):
        gate, up, down = (m.data[expert].float() for m in (self.gate, self.up, self.down))
        return ((x.float() @ gate.T).square() * (x.float() @ up.T)) @ down.T


@planted("ungated", WRONG)
class GatesUpByItself(with_spec(ReferenceMoE, gated=lambda spec: True)):
    def load(self, gate, up, down):
        super().load(up, up, down)


@planted("clamp", WRONG)
class NeverClamps(with_spec(ReferenceMoE, clamp=lambda spec: replace(spec.clamp, limit=1e9))):
    pass


@planted("clamp", WRONG)
class ClampsPlainSilu(with_spec(ReferenceMoE, clamp=lambda spec: replace(spec.clamp, steepness=1))):
    pass


@planted("bias", WRONG)
class SharesOneDownBias(ReferenceMoE):
    def load_biases(self, biases):
        super().load_biases({**biases, "down": biases["down"][[0] * self.spec.experts]})


@planted("weighs-inputs", WRONG)
class WeighsResults(with_spec(ReferenceMoE, weighs_inputs=lambda spec: False)):
    pass


@planted("absent-experts", WRONG)
class TakesAbsentForTheLast(ReferenceMoE):
    def run(self, x, ids, weights):
        return super().run(x, ids % self.spec.experts, weights)


@planted("float16", "changed its input residual")
class AddsInPlace(ReferenceNorm):
    def run(self, x, residual, weight, bias):
        results = super().run(x, residual, weight, bias)
        residual.add_(x)
        return results


@planted("bfloat16", WRONG)
class WrongEpsilon(with_spec(ReferenceNorm, eps=lambda spec: spec.eps / 10)): ...


@planted("float16", WRONG)
class SquaresInFloat16(ReferenceNorm):
    def run(self, x, residual, weight, bias):
        normed, total = super().run(x, residual, weight, bias)
        return normed * total.square().amax(-1, keepdim=True).isfinite(), total


@planted("64-of-128-interleaved", WRONG)
class HalvesNotPairs(with_spec(ReferenceRotary, interleaved=lambda spec: False)): ...


@planted("gelu-float32", WRONG)
class ApproximateGelu(with_spec(ReferenceGatedActivation, activation=lambda _: "gelu_tanh")): ...


@planted("silu-*", NAN)
class IgnoresStrides(ReferenceGatedActivation):
    def run(self, gate, up):
        return super().run(*(t.as_strided(t.shape, (t.shape[1], 1)) for t in (gate, up)))


@planted("silu-float32", "to be on the same device")
class UsesAHostTensor(ReferenceGatedActivation):
    def run(self, gate, up):
        return super().run(gate, up * torch.ones(self.spec.width))


@planted("bfloat16", WRONG)
class AlwaysRenormalizes(with_spec(ReferenceRouting, renormalize=lambda spec: True)): ...


@planted("renormalize-bfloat16", WRONG)
class WeightsInHalfPrecision(ReferenceRouting):
    def run(self, scores, bias):
        ids, weights = super().run(scores)
        return ids, weights.to(scores.dtype).float()


@planted("6-of-61", "experts that do not exist")
class PadsScoresWithZeros(ReferenceRouting):
    def run(self, scores, bias):
        return super().run(functional.pad(scores, (0, -self.spec.experts % 16)))


@planted("2-of-130", "leave out a better expert")
class SeesOnly128Experts(ReferenceRouting):
    def run(self, scores, bias):
        return super().run(scores[:, :128])


@planted("float16", "name an expert twice")
class FindsIdsByTheirScores(ReferenceRouting):
    def run(self, scores, bias):
        ids, weights = super().run(scores)
        matches = scores.gather(1, ids.long())[:, :, None] == scores[:, None, :]
        return matches.int().argmax(-1).int(), weights


@planted("not-finite", "experts that do not exist")
class NoExpertForNaN(ReferenceRouting):
    def run(self, scores, bias):
        ids, weights = super().run(scores)
        return ids.masked_fill(weights.isnan(), -1), weights


@planted("float32", "not torch.int32")
class WideIds(ReferenceRouting):
    def run(self, scores, bias):
        ids, weights = super().run(scores)
        return ids.long(), weights


@planted("float32", "of a replay")
class RoutesFrozenInCapture(ReferenceRouting):
    def run(self, scores, bias):
        ids = torch.empty(len(scores), self.spec.top_k, dtype=torch.int32, device=scores.device)
        weights = torch.empty_like(ids, dtype=torch.float32)
        seen = StandInDevice.backing(scores).tolist()

        def fill():
            found = ReferenceRouting.run(self, torch.tensor(seen))
            StandInDevice.backing(ids).copy_(found[0])
            StandInDevice.backing(weights).copy_(found[1])

        StandInDevice.launch(fill)
        return ids, weights


@planted("greedy-float16", "the first of the highest")
class LastOfTheHighest(ReferenceSampling):
    def run(self, logits, draws):
        return self.spec.vocab_size - 1 - super().run(logits.flip(-1), draws)


@planted("greedy-bfloat16", "of float32 logits")
class RoundsFloat32Logits(ReferenceSampling):
    def run(self, logits, draws):
        return super().run(logits.to(getattr(torch, self.spec.dtype)), draws)


@planted("greedy-float32", "the first of the highest")
class ComparesBitsAsIntegers(ReferenceSampling):
    def run(self, logits, draws):
        return super().run(logits.view(torch.int32), draws)


@planted("greedy-float32", "not in the vocabulary")
class NoTokenForAMaskedRow(ReferenceSampling):
    def run(self, logits, draws):
        return super().run(logits, draws).masked_fill(logits.amax(-1) == -torch.inf, -1)


class ChangedDraws(ReferenceSampling):
    def run(self, logits, draws):
        settings, indices = draws.unpack().copy(), list(draws.indices)
        self.change(settings, indices)
        return super().run(logits, Draws(settings.tobytes(), indices))


@planted("draws-top-k", "rules out")
class TopKOneLong(ChangedDraws):
    def change(self, settings, indices):
        settings["top_k"] += 1


@planted("draws-top-p", "never drew")
class TopPDropsTheTokenThatCrossesIt(ChangedDraws):
    def change(self, settings, indices):
        settings["top_p"] -= 0.1


@planted("draws-wide-top-p", ODDS)
class KeepsAtMost512Tokens(ChangedDraws):
    def change(self, settings, indices):
        settings["top_k"] = 512


@planted("draws-hot", ODDS)
class TemperatureAtMostTwo(ChangedDraws):
    def change(self, settings, indices):
        settings["temperature"] = settings["temperature"].clip(max=2)


@planted("draws-wide-top-k", ODDS)
class AddsTheIndexToTheSeed(ChangedDraws):
    def change(self, settings, indices):
        for row, index in enumerate(indices):
            settings["seed"][row] += index
            indices[row] = 0


@planted("draws-mixed", "its place in the batch")
class SeedsByRow(ChangedDraws):
    def change(self, settings, indices):
        indices[:] = [index + row for row, index in enumerate(indices)]


@planted("draws-mixed", "when run again")
class CountsItsRuns(ChangedDraws):
    runs = 0

    def change(self, settings, indices):
        self.runs += 1
        indices[:] = [index + self.runs for index in indices]


@planted("draws-mixed", "changed the others' tokens")
class OneBadRowSpoilsAll(ReferenceSampling):
    def run(self, logits, draws):
        return super().run(logits.add_(0 * logits.max()), draws)


@planted("sigmoid", "leave out a better expert")
class ChoosesWithoutTheBias(ReferenceRouting):
    def run(self, scores, bias):
        return super().run(scores, 0 * bias)


@planted("sigmoid-no-bias", "leave out a better expert")
class RanksSaturatedSigmoids(ReferenceRouting):
    def run(self, scores, bias):
        return super().run(scores, torch.zeros_like(scores[0]))


@planted("sigmoid", WRONG)
class WeighsWithTheBias(ReferenceRouting):
    def run(self, scores, bias):
        ids, weights = super().run(scores, bias)
        return ids, weights + bias[ids.long()]


@planted("sigmoid-groups", "leave out a better expert")
class IgnoresGroups(with_spec(ReferenceRouting, groups=lambda spec: 1)):
    pass


@planted("sigmoid-groups", WRONG)
class ForgetsTheScale(with_spec(ReferenceRouting, scale=lambda spec: 1)):
    pass


@planted("float32", WRONG)
class ConvolvesBackwards(ReferenceConvolution):
    def run(self, x, weight, bias, state, batch):
        return super().run(x, weight.flip(0), bias, state, batch)


@planted("float32", WRONG)
class StartsEveryPromptAfresh(ReferenceConvolution):
    def run(self, x, weight, bias, state, batch):
        state["history"][batch.slots[batch.decodes :]] = 0
        return super().run(x, weight, bias, state, batch)


@planted("float32", "values stand out")
class TakesSlotsInBatchOrder(ReferenceConvolution):
    def run(self, x, weight, bias, state, batch):
        in_order = torch.arange(len(batch.slots), device=x.device)
        return super().run(x, weight, bias, state, replace(batch, slots=in_order))


@planted("float32", "another sequence's part")
class ClearsTheLastSlot(ReferenceConvolution):
    def run(self, x, weight, bias, state, batch):
        state["history"][-1, 0, 0] = 0
        return super().run(x, weight, bias, state, batch)


@planted("bias", WRONG)
class AddsTheBiasLast(ReferenceConvolution):
    def run(self, x, weight, bias, state, batch):
        return (super().run(x, weight, None, state, batch) + bias).to(x.dtype)


@planted("no-activation", WRONG)
class AlwaysActivates(with_spec(ReferenceConvolution, activation=lambda spec: "silu")): ...


@planted("float32", WRONG)
class KeepsItsStateInBfloat16(ReferenceDeltaNet):
    def run(self, *inputs):
        result, (matrices,), slots = super().run(*inputs), inputs[-2].values(), inputs[-1].slots
        matrices[slots] = matrices[slots].bfloat16().float()
        return result


@planted("4-on-2-heads-24x40", WRONG)
class DealsKeyHeadsInTurn(ReferenceDeltaNet):
    def run(self, q, k, *rest):
        asked, group = self.spec, self.spec.value_heads // self.spec.key_heads
        self.spec = replace(asked, key_heads=asked.value_heads)
        result = super().run(q.repeat(1, group, 1), k.repeat(1, group, 1), *rest)
        self.spec = asked
        return result


@planted("4-on-2-heads-24x40", WRONG)
class ScalesQueriesByTheValueSize(
    with_spec(ReferenceDeltaNet, key_size=lambda spec: spec.value_size)
):
    pass


@planted("bfloat16", WRONG)
class ForgetsTheDecayBias(ReferenceDeltaNet):
    def run(self, q, k, v, write, decay, decay_bias, *rest):
        return super().run(q, k, v, write, decay, 0 * decay_bias, *rest)


@planted("bfloat16", WRONG)
class ForgetsTheSkip(ReferenceStateSpace):
    def run(self, q, k, v, time_step, bias, rates, skip, *rest):
        return super().run(q, k, v, time_step, bias, rates, 0 * skip, *rest)


@planted("bfloat16", WRONG)
class ClampsItsTimeSteps(ReferenceStateSpace):
    def run(self, q, k, v, time_step, *rest):
        return super().run(q, k, v, time_step.clamp(max=20), *rest)


@planted("4-on-2-heads-24x40", WRONG)
class SwapsBAndC(ReferenceStateSpace):
    def run(self, q, k, *rest):
        return super().run(k, q, *rest)


@planted("bfloat16", WRONG)
class ScalesByTheLatentSize(
    with_spec(ReferenceLatentAttention, scale=lambda s: (s.latent_size + s.rotary_size) ** -0.5)
):
    pass


@planted("cache-int8_per_token_head", WRONG)
class LeavesOutTheRotaryKey(ReferenceLatentAttention):
    def run(self, q, q_rotary, *rest):
        return super().run(q, 0 * q_rotary, *rest)


@planted("top-67", WRONG)
class DropsTheLastChoice(with_spec(ReferenceLatentAttention, top_k=lambda s: s.top_k - 1)): ...


@planted("odd-sizes", WRONG)
class ReadsValuesBeforeKeys(ReferenceLatentAttention):
    def run(self, *inputs):
        *tokens, weight, cache, batch = inputs
        return super().run(*tokens, weight.roll(self.spec.key_size, 1), cache, batch)


@planted("bfloat16", WRONG)
class TakesWeightsAsPositive(ReferenceIndexer):
    def run(self, q, k, weights, *rest):
        return super().run(q, k, weights.abs(), *rest)


@planted("top-9", "a position twice")
class RepeatsAChoice(ReferenceIndexer):
    def run(self, *inputs):
        chosen = super().run(*inputs)
        chosen[:, -1] = chosen[:, 0]
        return chosen


@planted("top-9", "one that it cannot see")
class CountsPositionsFromOne(ReferenceIndexer):
    def run(self, *inputs):
        return super().run(*inputs) + 1


@planted("both-ways-plain", WRONG)
class StaysCausal(with_spec(ReferenceAttention, both_ways=lambda spec: False)): ...


@planted("bfloat16", WRONG)
class LooksAheadUnasked(with_spec(ReferenceAttention, both_ways=lambda spec: True)): ...


@planted("both-ways-cache-int4_per_token_head", WRONG)
class MissesAnImagesLastToken(ReferenceAttention):
    def prepare(self, batch):
        if batch.ahead is None:
            return batch
        return replace(batch, ahead=(batch.ahead - 1).clamp(min=0))


@planted("both-ways-long", WRONG)
class StopsAtItsTilesLastQuery(ReferenceAttention):
    def prepare(self, batch):
        if batch.ahead is None:
            return batch
        left_in_tile = 63 - torch.arange(len(batch.ahead), device=batch.ahead.device) % 64
        return replace(batch, ahead=batch.ahead.minimum(left_in_tile))


@planted("both-ways-window-7", WRONG)
class WindowCutsBothWays(ReferenceAttention):
    def prepare(self, batch):
        if batch.ahead is None:
            return batch
        return replace(batch, ahead=batch.ahead.clamp(max=self.spec.window - 1))


@planted("many-segments", WRONG)
class JoinsItsSegments(ReferenceEncoderAttention):
    def run(self, q, k, v, starts, host_starts):
        return super().run(q, k, v, starts, [0, len(q)])


@planted("head-size-72", WRONG)
class ScalesByThePaddedHead(with_spec(ReferenceEncoderAttention, scale=lambda s: 128**-0.5)): ...


@planted("long", WRONG)
class AttendsToItsPadding(ReferenceEncoderAttention):
    def _attend(self, q, k, v):
        padding = (0, 0, 0, 0, 0, -len(k) % 16)
        return super()._attend(q, functional.pad(k, padding), functional.pad(v, padding))


@planted("float16", "in the same buffers")
class KeepsItsSegmentsByCount(ReferenceEncoderAttention):
    def run(self, q, k, v, starts, host_starts):
        kept = vars(self).setdefault((len(q), len(starts)), host_starts)
        return super().run(q, k, v, starts, kept)


@planted("scattered", WRONG)
class OneAdapterForATile(ReferenceAdapter):
    def prepare(self, slots):
        firsts = slots[::4].repeat_interleave(4)[: len(slots)]
        return torch.where(slots < 0, slots, firsts)


@planted("slots-2", "a token with no adapter")
class NoAdapterIsTheLastSlot(ReferenceAdapter):
    def prepare(self, slots):
        return slots % self.spec.slots


@planted("rank-320", WRONG)
class StopsAtRank256(ReferenceAdapter):
    def run(self, x, result, weights, step):
        up = weights.up.clone()
        up[:, 256:] = 0
        super().run(x, result, replace(weights, up=up), step)


@planted("five-projections", WRONG)
class TakesTheFirstProjectionsRank(ReferenceAdapter):
    def run(self, x, result, weights, step):
        unused = torch.arange(self.spec.rank, device=x.device) >= weights.ranks[:, :1]
        up = weights.up.masked_fill(unused[:, :, None], 0)
        super().run(x, result, replace(weights, up=up), step)


@planted("bfloat16", "other tokens and adapters")
class KeepsACopyOfTheAdapters(ReferenceAdapter):
    def run(self, x, result, weights, step):
        down = vars(self).setdefault("down", weights.down.clone())
        super().run(x, result, replace(weights, down=down), step)


@planted("bfloat16", "in a replay")
class SkipsACaptureWithoutAdapters(ReferenceAdapter):
    def run(self, x, result, weights, step):
        if (StandInDevice.backing(step) >= 0).any():
            super().run(x, result, weights, step)


# Under emulation, only some cases repeat a run.
@planted("*", "overwrote an earlier result")
class KeepsAResultForEachShape(ReferenceGatedActivation):
    def run(self, gate, up):
        result = super().run(gate, up)
        return vars(self).setdefault(result.shape, result).copy_(result)


@planted("int4-g128-zeros-large-bfloat16", NAN)
class StagesThroughFloat16(ReferenceLinear):
    def run(self, x):
        return super().run(x.half().to(x.dtype))


# Some need cases that emulation leaves out, so these run on a device in host memory.
for blind, case in zip(
    blind_kernels.BLIND,
    [
        *("long-sinks", "top-67", "int8-large-float16", "busy-experts", "tokens-past-2-16"),
        *("negative-bias", "draws-wide-top-p", "bias", "float32", "many-decodes"),
    ],
    strict=True,
):
    planted(case, "", device="blind")(blind)
