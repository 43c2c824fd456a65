/* The C ABI of an attnfuzz plugin: a shared library that exports attnfuzz_get_plugin().
 *
 * The major version changes if a layout does, and attnfuzz refuses a plugin of another major version. Within one,
 * structs only grow at their end, and each starts with its size. New tensors, forms and options reach a kernel only
 * once its domain names them, so a plugin keeps working with later releases.
 *
 * No exception may cross this interface. attnfuzz owns all that a call points to, until `run` returns.
 */
#ifndef ATTNFUZZ_PLUGIN_H
#define ATTNFUZZ_PLUGIN_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ATTNFUZZ_ABI_MAJOR 1
#define ATTNFUZZ_ABI_MINOR 1
#define ATTNFUZZ_MAX_RANK 6
#define ATTNFUZZ_NO_BLOCK 0xFFFF

enum attnfuzz_dtype {
  ATTNFUZZ_F32,
  ATTNFUZZ_F16,
  ATTNFUZZ_BF16,
  ATTNFUZZ_F64,
  ATTNFUZZ_BOOL, /* One byte. */
  ATTNFUZZ_I32,
  ATTNFUZZ_I64,
  ATTNFUZZ_U16,
  ATTNFUZZ_I8, /* From here on, since 1.1. Each has one byte. */
  ATTNFUZZ_U8,
  ATTNFUZZ_E4M3,
  ATTNFUZZ_E5M2,
  ATTNFUZZ_E8M0 /* 2^(byte - 127) */
};

/* The tensors of each form. Axes always come in the order given here; the layout shows in the strides alone.
 * "q", "k", "v", the caches and "out" share one type, unless some are quantized.
 * "lse" is f32 and contiguous. Lengths and tables are i32.
 * Query head h reads key head h / (H / Hkv).
 *
 * DENSE   q [B,H,Sq,D], k [B,Hkv,Sk,D], v [B,Hkv,Sk,Dv] -> out [B,H,Sq,Dv], lse [B,H,Sq]
 * PADDED  as DENSE, with q_lens [B] and kv_lens [B]. Rows of out and lse past q_lens may hold anything,
 *         unless the kernel sets padded_rows.
 * SPARSE  as PADDED, with blocks, u16 [B,H,ceil(Sq/block_q),ceil(Sk/block_k)]: the kept key blocks of each row of
 *         blocks in rising order, padded with ATTNFUZZ_NO_BLOCK.
 * DECODE  q [B,H,1,D], k_cache [B,Hkv,capacity,D], v_cache [B,Hkv,capacity,Dv], kv_lens [B] -> as DENSE.
 * CACHE   as DECODE with any Sq, and k [B,Hkv,Sq,D] and v [B,Hkv,Sq,Dv]. The kernel first writes these to the Sq slots
 *         that end at kv_lens[b], then attends to the first kv_lens[b] slots.
 * PACKED  q [Tq,H,D], k [Tk,Hkv,D], v [Tk,Hkv,Dv], cu_seqlens_q [B+1], cu_seqlens_k [B+1], q_lens [B], kv_lens [B]
 *         -> out [Tq,H,Dv], lse [H,Tq]
 * PAGED   as PACKED without k, v and cu_seqlens_k, but with k_cache [pages,page_size,Hkv,D], v_cache likewise, and
 *         block_table [B,P]. Key j of sequence b is slot j % page_size of page block_table[b][j / page_size].
 *
 * Any form may have these, once the domain names the field in brackets:
 *
 * mask          [mask, and packed_mask for PACKED and PAGED] bool (true attends) or a float type (added to the scores),
 *               [B,H,longest q_len,longest kv_len], where a broadcast axis has size 1.
 * alibi_slopes  [alibi] f32 [H] or [B,H]. The score of key j loses slope * |c - j|, where the query sits at key c.
 * sinks         [sinks] f32 [H]: one more logit in the sum of the weights and in lse. It has no value, scale or cap.
 * indices       [indices] i32 [B,longest q_len,K]: a query sees only these keys, in any order and padded with -1.
 *
 * These come through attnfuzz_find_option:
 *
 * softcap       Each scaled score x becomes softcap * tanh(x / softcap), before ALiBi and the mask.
 * chunk         A query at key c sees only keys j with j / chunk = c / chunk, and none if c is negative.
 * v_in_k        1: "v" and "v_cache" are the first Dv channels of "k" and "k_cache", in the same memory.
 *
 * A kernel that has a `backward` also gets DENSE, PADDED, PACKED and SPARSE calls with these:
 *
 * dout          The gradient of out, in its shape and type. Any stride may be 0. Its rows past q_lens are zeros.
 * dq, dk, dv    To be written, in the shapes and types of q, k and v. Their rows past a length may hold anything.
 * dsinks        f32 [H], if there are sinks. Likewise, for a kernel that sets writes_dsinks.
 */
enum attnfuzz_form {
  ATTNFUZZ_DENSE,
  ATTNFUZZ_PADDED,
  ATTNFUZZ_DECODE,
  ATTNFUZZ_CACHE,
  ATTNFUZZ_PACKED,
  ATTNFUZZ_PAGED,
  ATTNFUZZ_SPARSE
};

/* Once the domain names kv_dtype, the option "kv_dtype" may be one of these. The keys and values that the queries
 * attend to are then codes, and mean code * scale.
 *
 * E4M3, E5M2, I8  A code of that type for each channel, and f32 scales in "k_descale" and "v_descale".
 * Q8_0            u8 rows of ggml's blocks: an f16 scale and 32 i8 codes.
 * Q4_0            Likewise, in 16 bytes. Byte n holds code + 8 of channel n in its low half, and of n + 16 above.
 * NVFP4           u8 rows with two e2m1 codes in a byte, the even channel's in the low half. "k_descale" has an e4m3
 *                 scale for each 16 channels, and "k_global_scale", f32 [1], multiplies those. Likewise for v.
 * MXFP4           The same codes. "k_descale" has an e8m0 scale for each 32 channels.
 *
 * With q_dtype in the domain, "q" may be e4m3 or e5m2, with f32 scales in "q_descale". "out" keeps its type.
 *
 * In the CACHE form "k" and "v" have the type of "out", and the kernel quantizes them to the nearest code, saturating.
 * It chooses and writes the scales of tokens and blocks, and keeps all others. Under v_in_k it appends only "k".
 */
enum attnfuzz_encoding {
  ATTNFUZZ_KV_SAME,
  ATTNFUZZ_KV_E4M3,
  ATTNFUZZ_KV_E5M2,
  ATTNFUZZ_KV_I8,
  ATTNFUZZ_KV_Q8_0,
  ATTNFUZZ_KV_Q4_0,
  ATTNFUZZ_KV_NVFP4,
  ATTNFUZZ_KV_MXFP4
};

/* The option "scales_per" gives the shape of f32 scales: [1], or [B,Hkv] (also for q), or the axes of their codes with
 * one channel. The scales of blocks have those axes too, with a channel for each block. */
enum attnfuzz_scales_per { ATTNFUZZ_PER_TENSOR, ATTNFUZZ_PER_HEAD, ATTNFUZZ_PER_TOKEN };

enum attnfuzz_layout { ATTNFUZZ_BHSD, ATTNFUZZ_BSHD, ATTNFUZZ_BSH };

/* Query i sits at key i (TOP_LEFT) or at key i + kv_len - q_len (BOTTOM_RIGHT), by its own sequence's lengths. */
enum attnfuzz_causal { ATTNFUZZ_NOT_CAUSAL, ATTNFUZZ_TOP_LEFT, ATTNFUZZ_BOTTOM_RIGHT };

enum attnfuzz_status {
  ATTNFUZZ_OK,
  ATTNFUZZ_REFUSED, /* The kernel declines the call, or rejects an invalid one. */
  ATTNFUZZ_ERROR    /* It failed on a call that it should serve. */
};

typedef struct attnfuzz_tensor {
  const char* name;
  void* data; /* The first element. Device memory for a kernel whose device is "cuda". */
  int32_t dtype;
  int32_t rank;
  int64_t shape[ATTNFUZZ_MAX_RANK];
  int64_t strides[ATTNFUZZ_MAX_RANK]; /* In elements. */
} attnfuzz_tensor;

typedef struct attnfuzz_options {
  uint32_t size; /* sizeof(attnfuzz_options) in the attnfuzz that calls. */
  int32_t form;
  int32_t layout;
  int32_t causal;
  int32_t window_align; /* Where the queries sit: TOP_LEFT or BOTTOM_RIGHT. As `causal` where that is set. */
  int32_t has_scale;    /* If 0, `scale` is NaN and the kernel uses its default, which must be 1/sqrt(D). */
  double scale;         /* A float holds it exactly. */
  int64_t window_left;  /* A query at key c sees keys c - window_left to c + window_right. -1 leaves a side open. */
  int64_t window_right;
  int64_t max_q_len; /* The longest sequence, or more if the domain names spare_seqlen. */
  int64_t max_kv_len;
  int64_t start_pos; /* CACHE: the first slot to write, or -1 where sequences differ. */
  int64_t block_q;   /* SPARSE: tokens in a block. */
  int64_t block_k;
} attnfuzz_options;

/* An option that attnfuzz_options has no member for, under its name in a case. */
typedef struct attnfuzz_option {
  const char* name;
  double value;
} attnfuzz_option;

/* A keyword of the kernel's own, from --param. */
typedef struct attnfuzz_param {
  const char* name;
  const char* value; /* JSON text, such as 4, true or "fast" with its quotes. */
} attnfuzz_param;

typedef struct attnfuzz_call {
  uint32_t size;
  int32_t tensor_count;
  const attnfuzz_tensor* const* tensors;
  const attnfuzz_options* options;
  int64_t param_count;
  const attnfuzz_param* params;
  char* message; /* For the reason of a refusal or an error. */
  size_t message_size;
  void* stream; /* The cudaStream_t to launch on, for a kernel whose device is "cuda". */
  const void* user;
  int64_t option_count; /* Since 1.1. Read these two through attnfuzz_find_option. */
  const attnfuzz_option* named_options;
} attnfuzz_call;

typedef struct attnfuzz_kernel {
  uint32_t size; /* sizeof(attnfuzz_kernel) */
  int32_t writes_lse;
  const char* name;
  int32_t (*run)(const attnfuzz_call* call); /* Returns an attnfuzz_status. */

  /* All that follows may be null. */

  /* What the kernel takes, in the syntax of --only, such as "dtype=f16 causal=none,top_left head_dim%8=0".
   * An option that it does not name stays off: by default a kernel gets dense, contiguous, non-empty, valid BHSD calls
   * with equal heads and neither a mask nor a scale. */
  const char* domain;
  const char* allow;       /* Allowances, separated by commas. */
  const char* empty_rows;  /* What a row with no visible key holds: "zero" (the default), "nan" or "any". */
  const char* device;      /* "cpu" (the default) or "cuda". */
  const char* version;     /* Of the library behind the kernel. */
  const void* user;        /* Comes back as attnfuzz_call.user. */
  const char* padded_rows; /* Since 1.1. What the rows of out past q_lens hold: "any" (the default), "zero" or "nan". */
  /* Since 1.1. For a call that has "dout", this follows a `run` that succeeded, and gets the same call. "out" and "lse"
   * hold what `run` wrote. The domain need not name the field `backward`. */
  int32_t (*backward)(const attnfuzz_call* call);
  int32_t writes_dsinks;

  /* Since 1.1. What the bits of its outputs do not depend on, separated by commas: "repeat", "batch", "chunks",
   * "placement" and "hidden", or "all". */
  const char* invariant;
} attnfuzz_kernel;

typedef struct attnfuzz_plugin {
  uint32_t abi_major; /* ATTNFUZZ_ABI_MAJOR */
  uint32_t abi_minor; /* ATTNFUZZ_ABI_MINOR */
  int64_t kernel_count;
  const attnfuzz_kernel* kernels; /* An array. */
} attnfuzz_plugin;

/* The one symbol that a plugin defines. What it returns must live as long as the library. */
__attribute__((visibility("default"))) const attnfuzz_plugin* attnfuzz_get_plugin(void);

/* NOLINTBEGIN(modernize-use-nullptr): this is C. */

/* The tensor of that name, or null. */
static inline const attnfuzz_tensor* attnfuzz_find_tensor(const attnfuzz_call* call, const char* name) {
  for (int32_t i = 0; i < call->tensor_count; ++i) {
    if (strcmp(call->tensors[i]->name, name) == 0) return call->tensors[i];
  }
  return NULL;
}

/* The value of that keyword, or null. */
static inline const char* attnfuzz_find_param(const attnfuzz_call* call, const char* name) {
  for (int64_t i = 0; i < call->param_count; ++i) {
    if (strcmp(call->params[i].name, name) == 0) return call->params[i].value;
  }
  return NULL;
}

/* The value of that option, or `otherwise` if the call does not use it. */
static inline double attnfuzz_find_option(const attnfuzz_call* call, const char* name, double otherwise) {
  for (int64_t i = 0; call->size > offsetof(attnfuzz_call, named_options) && i < call->option_count; ++i) {
    if (strcmp(call->named_options[i].name, name) == 0) return call->named_options[i].value;
  }
  return otherwise;
}

/* NOLINTEND(modernize-use-nullptr) */

/* Gives the reason for a status: `return attnfuzz_decline(call, ATTNFUZZ_REFUSED, "head_dim is over 256");` */
static inline int32_t attnfuzz_decline(const attnfuzz_call* call, int32_t status, const char* reason) {
  const size_t length = strlen(reason) < call->message_size ? strlen(reason) : call->message_size - 1;
  memcpy(call->message, reason, length);
  call->message[length] = '\0';
  return status;
}

#ifdef __cplusplus
}
#endif

#endif /* ATTNFUZZ_PLUGIN_H */
