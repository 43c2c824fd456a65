#include "cases/recipe/fields.h"
#include "recordings/names.h"

namespace attnfuzz {

const std::vector<KnownName>& KnownNames() {
  using enum KnownName::Uses;
  static const std::vector<KnownName> kNames = [] {
    std::vector<KnownName> names = {
        {"q", kTensor | kParameter, "query"},
        {"k", kTensor | kParameter, "key k_new new_k"},
        {"v", kTensor | kParameter, "value v_new new_v"},
        {"mask", kTensor | kParameter, "attn_mask attn_bias", "attention_mask atten_mask bias"},
        {"q_lens", kTensor | kParameter, "seqused_q", "q_seqlens actual_seq_lengths"},
        {"kv_lens", kTensor | kParameter, "seqused_k", "kv_seqlens cache_seqlens seq_lens actual_seq_lengths_kv"},
        {"cu_seqlens_q", kTensor | kParameter},
        {"cu_seqlens_k", kTensor | kParameter, "cu_seqlens_kv"},
        {"k_cache", kTensor | kParameter, "key_cache kcache"},
        {"v_cache", kTensor | kParameter, "value_cache vcache"},
        {"k_cache_after", kTensor},
        {"v_cache_after", kTensor},
        {"block_table", kTensor | kParameter, "page_table block_tables"},
        {"blocks", kTensor | kParameter},
        {"indices", kTensor | kParameter, "topk_indices"},
        {"alibi_slopes", kTensor | kParameter},
        {"sinks", kTensor | kParameter, "s_aux learnable_sink attn_sink"},
        {"dout", kTensor | kParameter, "grad_out grad_output", "do d_out"},
        {"q_descale", kTensor | kSetting | kParameter, "q_scale descale_q"},
        {"k_descale", kTensor | kSetting | kParameter, "k_scale descale_k"},
        {"v_descale", kTensor | kSetting | kParameter, "v_scale descale_v"},
        {"k_global_scale", kTensor | kSetting | kParameter},
        {"v_global_scale", kTensor | kSetting | kParameter},
        {"k_descale_after", kTensor},
        {"v_descale_after", kTensor},
        {"kv_dtype", kSetting | kParameter},
        {"out_dtype", kParameter},
        {"head_dim_v", kSetting | kParameter, "d_v"},
        {"layout", kSetting | kParameter, "input_layout"},
        {"q_heads", kSetting | kParameter, "num_heads num_q_heads n_heads"},
        {"allow", kSetting, "", "allowances"},
        {"kv_heads", kParameter, "num_kv_heads num_key_value_heads n_kv_heads"},
        {"max_seqlen_q", kParameter, "seq_len"},
        {"max_seqlen_k", kParameter, "max_seqlen_kv"},
        {"dropout_p", kParameter, "drpout_p"},  // ExecuTorch's spelling.
        {"return_lse", kParameter, "return_softmax_lse return_attn_probs"},
    };
    for (const char* name : {"form", "dtype", "q_dtype", "scales_per", "kernel", "empty_rows", "attnfuzz_case"})
      names.push_back({name, kSetting});
    for (const char* name : {"block_q", "block_k", "start_pos"}) names.push_back({name, kSetting | kParameter});
    for (const char* name :
         {"enable_gqa", "window_size", "head_dim", "cache_seqlens", "q_nope", "q_pe", "ckv_cache", "kpe_cache"})
      names.push_back({name, kParameter});
    for (const Output& output : kOutputs)
      names.push_back(
          {output.name, kTensor | (IsGradient(output.id) ? 0 : kParameter), output.aliases, output.lookalikes});
    for (const Field& field : OptionFields())
      names.push_back({field.name, kSetting | kParameter, field.aliases, field.lookalikes});
    return names;
  }();
  return kNames;
}

const std::vector<Unmodelled>& UnmodelledOptions() {
  static const std::vector<Unmodelled> kOptions = {
      {"soft-capping under another name than `softcap`",
       "softcap soft_cap softcapping logit_cap logits_cap softcap_val", 0},
      {"attention sinks under another name than `sinks`", "sink sinks sink_logits s_aux softmax_offset", -HUGE_VAL},
      {"dropout", "dropout dropout_p dropout_rate dropout_prob dropout_probability", 0},
      {"dropout", "keep_prob", 1},
      {"ALiBi under another name than `alibi_slopes`", "alibi slopes alibi_slope", 0},
      {"a bias besides `mask`", "bias pse pse_shift", 0},
      {"a mask besides `mask`", "mask segment_ids topk_indices"},
      {"a scale under another name than `q_descale`, `k_descale` and `v_descale`",
       "descale descale_q descale_k descale_v q_scale k_scale v_scale kv_scale o_scale out_scale output_scale "
       "query_scale key_scale value_scale q_scales k_scales v_scales dequant_scale antiquant_scale",
       1},
      {"a zero point of quantized values", "zero_point antiquant_offset", 0},
      {"rotary embeddings", "rotary_cos rotary_sin cos_cache sin_cache"},
      {"a second part of Q and K", "qv q_pe k_pe q_rope k_rope kpe_cache"},
      {"attention in chunks under another name than `chunk`", "attention_chunk attention_chunk_size", 0},
      {"left padding", "cache_leftpad leftpad_k", 0},
      {"an index into the caches", "cache_batch_idx kv_batch_idx"},
  };
  return kOptions;
}

}  // namespace attnfuzz
