#include "recordings/cann.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "base/limits.h"
#include "base/words.h"
#include "cases/layout/forms.h"
#include "cases/recipe/domain.h"
#include "recordings/disk.h"

namespace attnfuzz {
namespace {

using Shape = std::vector<int64_t>;

constexpr int64_t kPageSize = 128, kMaskSize = 1024;
constexpr Causal kMaskTypes[] = {Causal::kNone, Causal::kBottomRight, Causal::kTopLeft};
constexpr std::string_view kArguments =
    "batch q_seqlen kv_seqlen num_heads kv_heads head_dim varied mask_type dtype paged";

int64_t Sum(const Shape& values) { return std::accumulate(values.begin(), values.end(), int64_t{0}); }
int64_t PagesOfASequence(const Shape& kv_lens) { return (std::ranges::max(kv_lens) + kPageSize - 1) / kPageSize; }

Tensor ReadRaw(const fs::path& path, DType dtype, const Shape& shape) {
  const MappedFile file(path);
  const int64_t expected = Within(path.string(), [&] { return ByteCount(shape, SizeOf(dtype)); });
  if (std::ssize(file.bytes()) != expected) {
    throw InputError("{} has {} bytes, but {} [{}] needs {}", path.string(), file.bytes().size(), Name(dtype),
                     fmt::join(shape, ", "), expected);
  }
  CheckMemory(path.string(), static_cast<double>(expected));
  Tensor tensor = Tensor::Uninitialized(dtype, shape);
  std::ranges::copy(file.bytes(), reinterpret_cast<char*>(tensor.data));
  return tensor;
}

Tensor IndexTensor(DType dtype, const Shape& values) {
  Tensor tensor = Tensor::Uninitialized(dtype, {std::ssize(values)});
  for (int64_t n = 0; n < tensor.Count(); ++n) Store(dtype, tensor.At(n), static_cast<double>(values[n]));
  return tensor;
}

Shape ReadLengths(const fs::path& path, const CannArgs& args, int64_t longest) {
  const Tensor tensor = ReadRaw(path, DType::kI64, {args.batch});
  const auto* first = reinterpret_cast<const int64_t*>(tensor.data);
  Shape lengths(first, first + args.batch);
  for (const int64_t length : lengths) {
    if (args.varied ? length >= 0 && length <= longest : length == longest) continue;
    throw InputError("{} holds the length {}, but the arguments say {}{}", path.string(), length,
                     args.varied ? "at most " : "", longest);
  }
  return lengths;
}

// These files only repeat the lengths, so they may be absent.
void CheckTokenCount(const fs::path& path, int64_t expected) {
  if (!fs::exists(path)) return;
  const auto found = static_cast<int64_t>(ReadRaw(path, DType::kI32, {1}).Get(0));
  if (found != expected) throw InputError("{} holds {}, but the lengths add up to {}", path.string(), found, expected);
}

// Each sequence owns the same number of pages. A case that asks for another order gets them backwards.
Shape BlockTable(const Case& c, const Shape& kv_lens) {
  Shape table(c.batch * PagesOfASequence(kv_lens));
  std::iota(table.begin(), table.end(), 0);
  if (c.storage.page_order != PageOrder::kInOrder) std::ranges::reverse(table);
  return table;
}

Tensor Paged(const Tensor& keys, const Shape& lengths, const Shape& table, Fill fill, Holds holds) {
  Tensor pool = Tensor::Uninitialized(keys.dtype, {std::ssize(table), kPageSize, keys.shape[1], keys.shape[3]});
  const int64_t pages = PagesOfASequence(lengths);
  for (int64_t n = 0; n < std::ssize(table); ++n) {
    const int64_t b = n / pages, first = n % pages * kPageSize,
                  count = std::clamp<int64_t>(lengths[b] - first, 0, kPageSize);
    CopySequences(keys.Slice(0, b, 1).Slice(2, first, count), {}, pool.Slice(0, table[n], 1).Transposed(1, 2),
                  UnusedOf(keys.dtype, fill, holds));
  }
  return pool;
}

Tensor UpperTriangle(DType dtype) {
  Tensor mask = Tensor::Zeros(dtype, {kMaskSize, kMaskSize});
  for (int64_t i = 0; i < kMaskSize; ++i) {
    for (int64_t j = i + 1; j < kMaskSize; ++j) Store(dtype, mask.At(i, j), 1);
  }
  return mask;
}

}  // namespace

CannArgs CannArgs::Parse(std::string_view text) {
  CheckBytes("the text", text.size(), limits::kHeaderBytes);
  const std::vector<std::string> words = Split(text, " \t\r\n,;\"'"), names = Split(kArguments, " ");
  if (words.size() != names.size())
    throw InputError("found {} arguments, but expected 10: {}", words.size(), kArguments);
  const auto number = [&](int n, double least, double most) {
    const std::string lower = Lowercase(words[n]);
    const Field field{.name = names[n], .min = least, .max = most};
    return static_cast<int64_t>(field.Parse(most == 1 && lower == "true"    ? "1"
                                            : most == 1 && lower == "false" ? "0"
                                                                            : words[n]));
  };
  const auto size = [&](int n) { return number(n, 1, limits::kLength); };
  const std::optional<DType> dtype = ParseDType(words[8]);
  if (dtype != DType::kF16 && dtype != DType::kBF16) throw InputError("dtype is half or bf16, not '{}'", words[8]);
  return {size(0),
          size(1),
          size(2),
          size(3),
          size(4),
          size(5),
          number(6, 0, 1) != 0,
          kMaskTypes[number(7, 0, 2)],
          *dtype,
          number(9, 0, 1) != 0};
}

std::string CannArgs::Text() const {
  return fmt::format("{} {} {} {} {} {} {:d} {} {} {:d}", batch, q_len, kv_len, q_heads, kv_heads, head_dim, varied,
                     std::ranges::find(kMaskTypes, causal) - kMaskTypes, dtype == DType::kF16 ? "half" : "bf16", paged);
}

Arrays ReadCannFolder(const fs::path& folder, const CannArgs& args) {
  const Shape q_lens = ReadLengths(folder / "q_seqlen.bin", args, args.q_len);
  const Shape kv_lens = ReadLengths(folder / "kv_seqlen.bin", args, args.kv_len);
  CheckTokenCount(folder / "q_ntokens.bin", Sum(q_lens));
  CheckTokenCount(folder / "kv_ntokens.bin", Sum(kv_lens));
  Arrays arrays{.tensors = {{"q", ReadRaw(folder / "q.bin", args.dtype, {Sum(q_lens), args.q_heads, args.head_dim})},
                            {"q_lens", IndexTensor(DType::kI64, q_lens)},
                            {"kv_lens", IndexTensor(DType::kI64, kv_lens)}},
                .metadata = {{"causal", GetField("causal").Text(static_cast<double>(args.causal))}}};
  const int64_t pages = PagesOfASequence(kv_lens);
  Shape keys = args.paged ? Shape{args.batch * pages, kPageSize} : Shape{Sum(kv_lens)};
  keys.insert(keys.end(), {args.kv_heads, args.head_dim});
  arrays.tensors[args.paged ? "k_cache" : "k"] = ReadRaw(folder / "k.bin", args.dtype, keys);
  arrays.tensors[args.paged ? "v_cache" : "v"] = ReadRaw(folder / "v.bin", args.dtype, keys);
  if (args.paged) arrays.tensors["block_table"] = ReadRaw(folder / "block_table.bin", DType::kI32, {args.batch, pages});
  return arrays;
}

void AddCannResult(const fs::path& file, std::string_view name, bool heads_first, Arrays& arrays) {
  const Tensor& q = arrays.tensors.at("q");
  const Shape shape = name == "out" ? q.Shape()
                      : heads_first ? Shape{q.shape[1], q.shape[0]}
                                    : Shape{q.shape[0], q.shape[1], 1};
  const int64_t found = std::ssize(MappedFile(file).bytes()), narrow = ByteCount(shape, SizeOf(q.dtype));
  if (found != narrow && found != 2 * narrow) {
    throw InputError("{} has {} bytes, but [{}] needs {} in {} or {} in f32", file.string(), found,
                     fmt::join(shape, ", "), narrow, Name(q.dtype), 2 * narrow);
  }
  arrays.tensors[std::string(name)] = ReadRaw(file, found == narrow ? q.dtype : DType::kF32, shape);
}

std::optional<std::string> CannObstacle(const Case& c) {
  // As in a kernel's domain, an option that is not named here stays off.
  static const Domain kHolds = Domain::ParseDeclared(
      "dtype=f16,bf16 form=dense,padded,decode,packed,paged causal=any grouped=any layout=any strides=any offsets=any "
      "kv_shared=any");
  for (const Clause& clause : kHolds.clauses())
    if (!clause.Holds(c)) return "CANN folders need " + clause.text;
  if (!GetField("surplus_queries").IsDefault(c)) return "CANN folders need q_len <= kv_len";
  return std::nullopt;
}

CannArgs CannArgsOf(const Case& c) {
  const bool varied = !c.q_lens.empty() || !c.kv_lens.empty();
  return {c.batch,    c.q_len, c.kv_len,         c.q_heads, c.kv_heads,
          c.head_dim, varied,  c.options.causal, c.dtype,   c.storage.form == Form::kPaged};
}

void WriteCannFolder(const fs::path& folder, const Case& c, const Attention& a, const Outputs& answer) {
  const CannArgs args = CannArgsOf(c);
  const Shape q_lens = QueryLengths(a), kv_lens = KeyLengths(a), table = args.paged ? BlockTable(c, kv_lens) : Shape{};
  const auto write = [&](const char* name, const Tensor& tensor) { WriteNewFile(folder / name, "", {tensor}); };
  WriteNewFile(folder / "args.txt", args.Text() + "\n");
  write("q.bin", Pack(a.q, q_lens));
  write("k.bin", args.paged ? Paged(a.k, kv_lens, table, c.storage.fill, Holds::kKeys) : Pack(a.k, kv_lens));
  write("v.bin", args.paged ? Paged(a.v, kv_lens, table, c.storage.fill, Holds::kValues) : Pack(a.v, kv_lens));
  write("block_table.bin", IndexTensor(DType::kI32, table));
  write("q_seqlen.bin", IndexTensor(DType::kI64, q_lens));
  write("kv_seqlen.bin", IndexTensor(DType::kI64, kv_lens));
  write("q_ntokens.bin", IndexTensor(DType::kI32, {Sum(q_lens)}));
  write("kv_ntokens.bin", IndexTensor(DType::kI32, {Sum(kv_lens)}));
  write("dataext.bin", IndexTensor(DType::kI32, {Sum(q_lens), Sum(kv_lens)}));
  if (args.causal == Causal::kBottomRight) write("mask.bin", UpperTriangle(args.dtype));

  const Tensor out = Pack(answer[kOut], q_lens), lse = Pack(answer[kLse], q_lens);
  write("golden.bin", out.As(args.dtype).As(DType::kF32));
  write("golden_gpu.bin", out.As(DType::kF32));
  write("golden_lse.bin", lse.As(args.dtype).As(DType::kF32));
  write("golden_gpu_lse.bin", lse.Transposed(0, 1).As(DType::kF32));
}

}  // namespace attnfuzz
