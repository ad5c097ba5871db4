"""A text with the tokens that a model generated after it, as one longer sample."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from hookrun.data.tokenizing import TextEncoder
from hookrun.tensors import trees
from hookrun.tensors.batch import DECODER, Sample


def with_response(prompt: Sample, response: Sequence[int], encoder: TextEncoder) -> Sample:
    """An encoder's text stays as it is, and the response is the decoder's. Padding that the prompt came with goes."""
    if "decoder_input_ids" in prompt.kwargs:
        ids = [int(prompt.kwargs["decoder_input_ids"][0]), *response]
        own = {"decoder_input_ids": torch.tensor(ids), DECODER: torch.ones(len(ids), dtype=torch.int64)}
        padding = prompt.padding and {**prompt.padding, "decoder_input_ids": prompt.padding["input_ids"], DECODER: 0}
        tokens = encoder.spelling.tokens(ids)
        return replace(prompt, kwargs=prompt.kwargs | own, padding=padding, decoder_tokens=tokens, response=[*response])
    assert prompt.token_ids is not None and prompt.mask is not None
    real, added = prompt.mask, torch.tensor(response, dtype=torch.int64)
    ids_path = ".1.input_ids" if "input_ids" in prompt.kwargs else next(iter(prompt.by_path))

    def extend(path: str, tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != real.shape:
            return tensor
        kept = tensor[real]
        later = added if path == ids_path else kept[-1:].expand(len(added), *kept.shape[1:])
        return torch.cat([kept, (later + 1 + torch.arange(len(added)) if "position" in path else later).to(kept.dtype)])

    args, kwargs = trees.map_leaves(extend, (prompt.args, prompt.kwargs))
    ids = [*compress(prompt.token_ids, real.tolist()), *response]
    start, tokens = len(ids) - len(response), encoder.spelling.tokens(ids)
    longer = replace(prompt, args=args, kwargs=kwargs, mask=torch.ones(len(ids), dtype=torch.bool), token_ids=ids)
    longer.tokens, longer.response_start, longer.response = tokens, start, [*response]
    if prompt.text is not None and prompt.offsets is not None and prompt.word_ids is not None and response:
        said = encoder.from_ids({"input_ids": [*response]})
        # Some tokenizers drop the space ahead of the first word that they decode.
        lead = prompt.text + (" " if tokens[start].startswith(" ") and not said.text.startswith(" ") else "")
        longer.text = lead + said.text
        longer.offsets = [*prompt.offsets, *((first + len(lead), end + len(lead)) for first, end in said.offsets)]
        apart = 1 + max(filter(None, prompt.word_ids), default=0)
        longer.word_ids = [*prompt.word_ids, *(None if word is None else apart + word for word in said.words)]
    return longer
