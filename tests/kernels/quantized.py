"""Correct attention on codes in the styles that people write it, and a few faults. None has a word of attnfuzz."""

import torch
from styles import core

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def attend(q, k, v, dtype, causal=None):
    return core(q.double(), k, v, causal)[0].to(dtype)


def broadcasting(q, k, v, is_causal=False, k_scale=None, v_scale=None):
    """It takes whatever PyTorch can multiply."""
    k, v = (x.double() if scale is None else x.double() * scale for x, scale in ((k, k_scale), (v, v_scale)))
    return attend(q, k, v, q.dtype, "top_left" if is_causal else None)


def numbers(q, k, v, k_scale=1.0, v_scale=1.0):
    assert isinstance(k_scale, float) and k.dtype in (q.dtype, torch.float8_e4m3fn)
    return attend(q, k.double() * k_scale, v.double() * v_scale, q.dtype)


def like_flash_attn_3(q, k, v, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None):
    """Nothing but fp8, BSHD, and always bf16 out."""
    assert q.shape[3] in (32, 128)
    assert q.dtype == k.dtype == torch.float8_e4m3fn and q_descale.shape == k_descale.shape == (len(q), k.shape[2])
    q, k, v = (
        x.double().transpose(1, 2) * scale.repeat_interleave(x.shape[2] // k.shape[2], 1)[..., None, None]
        for x, scale in ((q, q_descale), (k, k_descale), (v, v_descale))
    )
    return core(q, k, v, "bottom_right" if causal else None, softmax_scale)[0].transpose(1, 2).bfloat16()


def fp8_queries(q, k, v, q_descale=None, k_descale=None, v_descale=None, out_dtype=None):
    """Q has a scale for each of its own heads."""
    scales = (1 if x is None else x[:, :, None, None] for x in (q_descale, k_descale, v_descale))
    assert k_descale is None or k_descale.ndim == 2
    return attend(*(x.double() * scale for x, scale in zip((q, k, v), scales)), out_dtype or q.dtype)


def first_scale(q, k, v, k_descale, v_descale):
    """As a kernel that is given pointers does: it reads one scale, and any byte as e4m3."""
    k, v = (x.view(torch.float8_e4m3fn).double() * s.flatten()[0] for x, s in ((k, k_descale), (v, v_descale)))
    return attend(q, k, v, q.dtype)


def paged_int8(q, k_cache, v_cache, cu_seqlens_q, kv_lens, block_table, k_scale, v_scale):
    """A scale for each token, [pages, page size, heads]."""
    assert k_cache.dtype == torch.int8 and k_scale.shape == k_cache.shape[:3]
    outs = []
    for queries, length, pages in zip(q.split(cu_seqlens_q.diff().tolist()), kv_lens, block_table):
        k, v = (
            (x[pages].double() * scale[pages][..., None]).flatten(0, 1)[:length].transpose(0, 1)[None]
            for x, scale in ((k_cache, k_scale), (v_cache, v_scale))
        )
        outs.append(attend(queries.transpose(0, 1)[None], k, v, q.dtype)[0].transpose(0, 1))
    return torch.cat(outs)


def fp4(x, low_first=True):
    halves = [x & 15, x >> 4]
    return E2M1[torch.stack(halves if low_first else halves[::-1], -1).flatten(-2).long()]


def mxfp4(q, k, v, k_scale, v_scale, low_first=True):
    assert k_scale.dtype == torch.uint8
    k, v = (
        fp4(x, low_first) * (s.double() - 127).exp2().repeat_interleave(32, -1) for x, s in ((k, k_scale), (v, v_scale))
    )
    return attend(q, k, v, q.dtype)


def nvfp4(q, k, v, k_descale, v_descale, k_global_scale, v_global_scale):
    scales = (k_descale.double() * k_global_scale, v_descale.double() * v_global_scale)
    return attend(q, *(fp4(x) * scale.repeat_interleave(16, -1) for x, scale in zip((k, v), scales)), q.dtype)


def ggml_blocks(q, k, v, kv_dtype):
    def values(x):
        blocks = x.unflatten(-1, (-1, {"q8_0": 34, "q4_0": 18}[kv_dtype]))
        scale, codes = blocks[..., :2].clone(memory_format=torch.contiguous_format).view(torch.float16), blocks[..., 2:]
        codes = codes.view(torch.int8) if kv_dtype == "q8_0" else torch.cat([codes & 15, codes >> 4], -1).int() - 8
        return (codes * scale.double()).flatten(-2)

    return attend(q, values(k), values(v), q.dtype)


def appending(q, k_cache, v_cache, k, v, kv_lens, k_descale, v_descale, most=448):
    """Written for e4m3, though nothing checks that. It divides in the type of the new tokens."""
    assert k_descale.ndim == 0
    outs = []
    for b, end in enumerate(kv_lens.tolist()):
        for cache, new, scale in ((k_cache, k, k_descale), (v_cache, v, v_descale)):
            cache[b, :, end - new.shape[2] : end] = (new[b] / scale.item()).clamp(-most, most).to(cache.dtype)
        keys, values = (x[b : b + 1, :, :end].double() * s for x, s in ((k_cache, k_descale), (v_cache, v_descale)))
        outs.append(attend(q[b : b + 1], keys, values, q.dtype))
    return torch.cat(outs)


def appending_int8(q, k_cache, v_cache, k, v, kv_lens, k_descale, v_descale):
    """It chooses a scale for each new token, with a floor."""
    assert k_cache.dtype == torch.int8 and k_descale.shape == (*k_cache.shape[:3], 1)
    outs = []
    for b, end in enumerate(kv_lens.tolist()):
        for cache, new, scales in ((k_cache, k, k_descale), (v_cache, v, v_descale)):
            scale = scales[b, :, end - new.shape[2] : end] = (new[b].float().abs().amax(-1, True) / 127.5).clamp(
                min=1e-6
            )
            cache[b, :, end - new.shape[2] : end] = (new[b] / scale).round().clamp(-128, 127)
        keys, values = (
            x[b : b + 1, :, :end].double() * s[b, :, :end] for x, s in ((k_cache, k_descale), (v_cache, v_descale))
        )
        outs.append(attend(q[b : b + 1], keys, values, q.dtype))
    return torch.cat(outs)


def to_fp4(x):
    nibbles = (x.abs()[..., None].clamp(max=6) - E2M1[:8]).abs().argmin(-1) + 8 * (x < 0)
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).flatten(-2).byte()


def to_blocks(x, kv_dtype, global_scale):
    """The stored rows and any scales beside them, by the recipes of ggml, NVIDIA and the OCP."""
    x = x.float().unflatten(-1, (-1, 16 if kv_dtype == "nvfp4" else 32))
    peak = x.gather(-1, x.abs().argmax(-1, True))
    if kv_dtype == "nvfp4":
        scale = (peak.abs() / 6 / global_scale).clamp(max=448).to(torch.float8_e4m3fn)
        return to_fp4((x / (scale.float() * global_scale)).nan_to_num()), scale[..., 0]
    if kv_dtype == "mxfp4":
        exponent = (peak.abs().double().log2().floor() - 2).clamp(min=-127)
        return to_fp4(x / exponent.exp2()), (exponent[..., 0] + 127).byte().view(torch.float8_e8m0fnu)
    scale = peak.abs() / 127 if kv_dtype == "q8_0" else peak / -8
    quotients = x * (1 / scale).nan_to_num(0, 0, 0)
    if kv_dtype == "q8_0":
        codes = quotients.round().char().view(torch.uint8)
    else:
        low, high = (quotients + 8.5).byte().clamp(max=15).chunk(2, -1)
        codes = low + 16 * high
    return torch.cat([scale.half().contiguous().view(torch.uint8), codes], -1).flatten(-2), None


def appending_blocks(
    q, k_cache, v_cache, k, v, kv_lens, kv_dtype, k_descale, v_descale, k_global_scale, v_global_scale
):
    outs, scales, factors = [], (k_descale, v_descale), (k_global_scale, v_global_scale)
    assert kv_dtype in ("q8_0", "q4_0", "nvfp4", "mxfp4")
    for b, end in enumerate(kv_lens.tolist()):
        slots = b, slice(None), slice(end - k.shape[2], end)
        for cache, new, stored, factor in zip((k_cache, v_cache), (k, v), scales, factors):
            cache[slots], own = to_blocks(new[b], kv_dtype, factor)
            if own is not None:
                stored[slots] = own
        inputs = [q[b : b + 1], *(x[b : b + 1, :, :end] for x in (k_cache, v_cache, *scales) if x is not None)]
        if kv_dtype == "mxfp4":
            outs.append(mxfp4(*inputs[:3], *(x.view(torch.uint8) for x in inputs[3:])))
        else:
            outs.append(nvfp4(*inputs, *factors) if kv_dtype == "nvfp4" else ggml_blocks(*inputs, kv_dtype))
    return torch.cat(outs)


def rounds_to_its_type(q, k, v, k_descale, v_descale):
    return attend(q, (k.float() * k_descale).to(q.dtype), (v.float() * v_descale).to(q.dtype), q.dtype)


def wrong_sequence(q, k, v, k_descale, v_descale):
    return attend(q, k.double() * k_descale[:1, :, None, None], v.double() * v_descale[:, :, None, None], q.dtype)


def ignores_value_scale(q, k, v, k_descale, v_descale):
    return attend(q, k.double() * k_descale, v, q.dtype)


def overflows_on_codes(q, k, v, k_descale=None, v_descale=None):
    return broadcasting(q, k, v, False, k_descale, v_descale) / (k_descale is None)


def swapped_nibbles(q, k, v, k_scale, v_scale):
    return mxfp4(q, k, v, k_scale, v_scale, low_first=False)


def clamps_at_240(q, k_cache, v_cache, k, v, kv_lens, k_descale, v_descale):
    return appending(q, k_cache, v_cache, k, v, kv_lens, k_descale, v_descale, most=240)
