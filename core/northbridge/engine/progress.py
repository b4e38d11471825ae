"""Waits for a stream to end, behind a progress bar."""

from tqdm.auto import tqdm

from northbridge.engine.stream import Delta, Stream

_PROGRESS_SECONDS = 0.2


def gather(
    stream: Stream, total: int, use_tqdm: bool, what: str = "Generating"
) -> dict[int, Delta]:
    """Each choice's deltas, merged."""
    merged: dict[int, Delta] = {}
    tokens = 0
    with tqdm(total=total, desc=what, unit="output", disable=not use_tqdm) as bar:
        finished = not total
        while not finished:
            finished = stream.finished.wait(_PROGRESS_SECONDS)
            deltas = stream.take()
            tokens += sum(len(delta.token_ids) for delta in deltas)
            for delta in deltas:
                delta.merge_into(merged)
            elapsed = bar.format_dict["elapsed"] if use_tqdm else 0
            if elapsed:
                bar.set_postfix_str(f"{tokens / elapsed:.1f} tokens/s", refresh=False)
                bar.update(sum(delta.finish_reason is not None for delta in deltas))
                bar.refresh()
    return merged
