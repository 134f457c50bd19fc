#include "training_ops/cpu/chain_compiler.h"

#include <algorithm>
#include <array>
#include <map>

#include "core/base/lru_cache.h"
#include "core/base/sanitizer.h"
#include "core/base/switches.h"
#include "training_ops/simd/tuning.h"

#ifdef __x86_64__
#include <xbyak/xbyak.h>

namespace ortt::cpu {
namespace {

using Xbyak::Xmm;

bool IsSumNode(const Node& node) { return node.op == "ortt::SumToShape"; }

// In a register, a bool is a lane of all ones or all zeros, and a bfloat16 is a float32.
class VectorAssembler : public Xbyak::CodeGenerator {
 public:
  using Emit = void (*)(VectorAssembler&, const Xmm& out, std::span<const Xmm> in);

  // Null for an operator that has no code here. `out` is never one of the inputs.
  static Emit Find(const Graph& body, const Node& node);

 protected:
  enum Constant : uint8_t {
    kOne,
    kLowBit,
    kSign,
    kAll,
    kHalfUlp,
    kHighHalf,
    kQuietNan,
    kConstants
  };

  VectorAssembler(size_t bytes, int lanes)
      : CodeGenerator(bytes, Xbyak::DontSetProtectRWE), has_masks_(lanes == 16), width_(lanes) {}

  // The registers from 0 on are free for values. The next two are for the instructions here.
  int value_registers() const { return has_masks_ ? 30 : 14; }
  int width() const { return width_; }
  void set_width(int lanes) { width_ = lanes; }
  Xmm Vector(int index) const { return Vector(index, width_); }

  void Load(const Xmm& to, const Xbyak::RegExp& from, DType dtype, bool repeats) {
    const Xmm low(to.getIdx());
    repeats = repeats || width_ == 1;
    if (dtype == DType::kFloat32)
      return repeats ? vbroadcastss(to, ptr[from]) : vmovups(to, ptr[from]);
    if (dtype == DType::kBFloat16) {
      repeats ? vpbroadcastw(to, ptr[from]) : vpmovzxwd(to, ptr[from]);
      return vpslld(to, to, 16);
    }
    if (repeats) vpbroadcastb(low, ptr[from]);
    repeats ? vpmovzxbd(to, low) : vpmovzxbd(to, ptr[from]);
    vpslld(to, to, 31);
    vpsrad(to, to, 31);
  }

  void Store(const Xbyak::RegExp& to, const Xmm& from, DType dtype) {
    if (dtype == DType::kFloat32)
      return width_ == 1 ? vmovss(ptr[to], from) : vmovups(ptr[to], from);
    const bool is_bool = dtype == DType::kBool;
    const Xmm bits = Spare(0), low(bits.getIdx()), high(Spare(1).getIdx());
    vpsrld(bits, from, is_bool ? 31 : 16);
    if (width_ == 1) return is_bool ? vpextrb(ptr[to], low, 0) : vpextrw(ptr[to], low, 0);
    if (has_masks_) return is_bool ? vpmovdb(ptr[to], bits) : vpmovdw(ptr[to], bits);
    if (width_ == 8) vextracti128(high, Xbyak::Ymm(bits.getIdx()), 1);
    vpackusdw(low, low, high);
    if (is_bool) vpackuswb(low, low, low);
    const int bytes = is_bool ? width_ : 2 * width_;
    bytes == 16 ? vmovups(ptr[to], low) : bytes == 8 ? vmovq(ptr[to], low) : vmovd(ptr[to], low);
  }

  // Adds up a register's lanes until only those of the next narrower width are left.
  void Fold(int index) {
    const Xmm sum = Vector(index, width_ / 2), upper = Vector(value_registers(), width_ / 2);
    if (width_ == 16) {
      vextractf32x8(upper, Xbyak::Zmm(index), 1);
    } else if (width_ == 8) {
      has_masks_ ? vextractf32x4(upper, Xbyak::Ymm(index), 1)
                 : vextractf128(upper, Xbyak::Ymm(index), 1);
    } else {
      vmovhlps(upper, sum, sum);
      vaddps(sum, sum, upper);
      vmovshdup(upper, sum);
    }
    vaddps(sum, sum, upper);
  }

  void AppendConstants() {
    constexpr std::array<uint32_t, kConstants> kBits = {
        0x3F800000, 1, 0x80000000, 0xFFFFFFFF, 0x7FFF, 0xFFFF0000, 0x7FC00000};
    align(64);
    for (int constant = 0; constant < kConstants; ++constant) {
      L(constants_[constant]);
      for (int lane = 0; lane < 16; ++lane) dd(kBits[constant]);
    }
  }

 private:
  enum Predicate : uint8_t { kEqual = 0, kUnordered = 3, kLess = 17, kLessOrEqual = 18 };

  static Xmm Vector(int index, int lanes) {
    return {lanes == 16  ? Xbyak::Operand::ZMM
            : lanes == 8 ? Xbyak::Operand::YMM
                         : Xbyak::Operand::XMM,
            index};
  }
  Xmm Spare(int index) const { return Vector(value_registers() + index); }
  Xbyak::Address At(Constant constant) { return ptr[rip + constants_[constant]]; }

  void Compare(const Xmm& out, const Xmm& a, const Xmm& b, Predicate predicate) {
    if (!has_masks_) return vcmpps(out, a, b, predicate);
    vcmpps(k1, a, b, predicate);
    vpmovm2d(out, k1);
  }

  void Select(const Xmm& out, const Xmm& condition, const Xmm& yes, const Xmm& no) {
    if (!has_masks_) return vblendvps(out, no, yes, condition);
    vpmovd2m(k1, condition);
    vblendmps(out | k1, no, yes);
  }

  // vmaxps and vminps give their last operand for a tie or a NaN, so they lose a NaN in `other`.
  void KeepNan(const Xmm& out, const Xmm& other) {
    Compare(Spare(0), other, other, kUnordered);
    Select(out, Spare(0), other, out);
  }

  // To the nearest, with ties to even.
  void RoundToBFloat16(const Xmm& out, const Xmm& x) {
    vpsrld(out, x, 16);
    vandps(out, out, At(kLowBit));
    vpaddd(out, out, At(kHalfUlp));
    vpaddd(out, out, x);
    vandps(out, out, At(kHighHalf));
    Compare(Spare(0), x, x, kUnordered);
    vmovups(Spare(1), At(kQuietNan));
    Select(out, Spare(0), Spare(1), out);
  }

  bool has_masks_;
  int width_;
  std::array<Xbyak::Label, kConstants> constants_;
};

VectorAssembler::Emit VectorAssembler::Find(const Graph& body, const Node& node) {
  using enum DType;
  using A = VectorAssembler&;
  using Out = const Xmm&;
  using In = std::span<const Xmm>;
  struct Row {
    std::string_view op;
    DType last_input, output;
    Emit emit;
  };
  constexpr Emit kWhere = [](A a, Out y, In x) { a.Select(y, x[0], x[1], x[2]); };
  // clang-format off
  static constexpr auto kRows = std::to_array<Row>({
      {"Add", kFloat32, kFloat32, [](A a, Out y, In x) { a.vaddps(y, x[0], x[1]); }},
      {"Sub", kFloat32, kFloat32, [](A a, Out y, In x) { a.vsubps(y, x[0], x[1]); }},
      {"Mul", kFloat32, kFloat32, [](A a, Out y, In x) { a.vmulps(y, x[0], x[1]); }},
      {"Div", kFloat32, kFloat32, [](A a, Out y, In x) { a.vdivps(y, x[0], x[1]); }},
      {"Sqrt", kFloat32, kFloat32, [](A a, Out y, In x) { a.vsqrtps(y, x[0]); }},
      {"Neg", kFloat32, kFloat32, [](A a, Out y, In x) { a.vxorps(y, x[0], a.At(kSign)); }},
      {"Max", kFloat32, kFloat32, [](A a, Out y, In x) { a.vmaxps(y, x[1], x[0]); a.KeepNan(y, x[1]); }},
      {"Min", kFloat32, kFloat32, [](A a, Out y, In x) { a.vminps(y, x[1], x[0]); a.KeepNan(y, x[1]); }},
      {"Equal", kFloat32, kBool, [](A a, Out y, In x) { a.Compare(y, x[0], x[1], kEqual); }},
      {"Less", kFloat32, kBool, [](A a, Out y, In x) { a.Compare(y, x[0], x[1], kLess); }},
      {"LessOrEqual", kFloat32, kBool, [](A a, Out y, In x) { a.Compare(y, x[0], x[1], kLessOrEqual); }},
      {"And", kBool, kBool, [](A a, Out y, In x) { a.vandps(y, x[0], x[1]); }},
      {"Or", kBool, kBool, [](A a, Out y, In x) { a.vorps(y, x[0], x[1]); }},
      {"Not", kBool, kBool, [](A a, Out y, In x) { a.vxorps(y, x[0], a.At(kAll)); }},
      {"Where", kFloat32, kFloat32, kWhere},
      {"Where", kBFloat16, kBFloat16, kWhere},
      {"Cast", kBool, kFloat32, [](A a, Out y, In x) { a.vandps(y, x[0], a.At(kOne)); }},
      {"Cast", kBFloat16, kFloat32, [](A a, Out y, In x) { a.vmovaps(y, x[0]); }},
      {"Cast", kFloat32, kBFloat16, [](A a, Out y, In x) { a.RoundToBFloat16(y, x[0]); }},
  });
  // clang-format on
  for (const Row& row : kRows) {
    if (row.op == node.op && row.last_input == body.values[node.inputs.back()].dtype &&
        row.output == body.values[node.outputs[0]].dtype)
      return row.emit;
  }
  return nullptr;
}

// The loops over a tile. A row is done in whole vectors, then in narrower ones, and last singly.
class ChainAssembler : public VectorAssembler {
 public:
  ChainAssembler(const Graph& body, std::span<const Node> nodes,
                 const std::vector<ChainOperand>& operands, int lanes)
      : VectorAssembler(4096 + 768 * nodes.size(), lanes), body_(body), nodes_(nodes) {
    AssignOperands(operands);
    for (const Xbyak::Reg64& saved : {rbx, rbp, r12, r13, r14, r15}) push(saved);
    for (const auto& [value, operand] : operands_) {
      if (operand.pointer) mov(*operand.pointer, operand.Data(*this));
    }
    Xbyak::Label next_row;
    L(next_row);
    AddRow(lanes);
    for (const auto& [value, operand] : operands_) AddStepToNextRow(operand);
    dec(rows_);
    jnz(next_row, T_NEAR);
    vzeroupper();
    for (const Xbyak::Reg64& saved : {r15, r14, r13, r12, rbp, rbx}) pop(saved);
    ret();
    AppendConstants();
    ready();
    setProtectModeRE();
  }

 private:
  struct Memory : ChainOperand {
    Xbyak::Address Data(const ChainAssembler& a) const { return a.qword[a.tiles_ + offset]; }
    Xbyak::Address RowBytes(const ChainAssembler& a) const {
      return a.qword[a.tiles_ + offset + offsetof(ChainTile, row_bytes)];
    }

    size_t offset;  // Of its ChainTile.
    std::optional<Xbyak::Reg64> pointer;
  };

  // The operands that move along a row are the first to get registers for their pointers.
  void AssignOperands(const std::vector<ChainOperand>& operands) {
    std::vector<Xbyak::Reg64> free = {r9, r10, r11, rbx, rbp, r12, r13, r14, r15};
    for (const bool moves : {true, false}) {
      for (size_t index = 0; index < operands.size(); ++index) {
        if (operands[index].varies_by_column != moves) continue;
        Memory& operand =
            operands_[operands[index].value] = {operands[index], index * sizeof(ChainTile)};
        if (free.empty()) continue;
        operand.pointer = free.back();
        free.pop_back();
      }
    }
    for (int index = value_registers(); index-- > 0;) free_.push_back(index);
    for (const Node& node : nodes_) {
      const ValueId result = node.outputs[0];
      if (IsSumNode(node) && !operands_.at(result).varies_by_column) row_sums_[result] = Allocate();
      last_reader_[result] = &node;
      for (const ValueId input : node.inputs) last_reader_[input] = &node;
    }
  }

  int Allocate() {
    if (free_.empty()) throw Xbyak::Error(Xbyak::ERR_BAD_COMBINATION);
    const int index = free_.back();
    free_.pop_back();
    return index;
  }

  Xbyak::RegExp AddressOf(ValueId value, int64_t element_size) {
    const Memory& operand = operands_.at(value);
    if (!operand.pointer) mov(rax, operand.Data(*this));
    const Xbyak::Reg64 row = operand.pointer.value_or(rax);
    return operand.varies_by_column ? row + column_ * static_cast<int>(element_size)
                                    : Xbyak::RegExp(row);
  }

  void AddRow(int lanes) {
    xor_(column_, column_);
    for (const auto& [value, index] : row_sums_) vxorps(Xmm(index), Xmm(index), Xmm(index));
    for (const int lanes_now : {16, 8, 4, 1}) {
      if (lanes_now > lanes) continue;
      set_width(lanes_now);
      Xbyak::Label again, done;
      lea(last_start_, ptr[columns_ - width()]);
      cmp(column_, last_start_);
      jg(done, T_NEAR);
      L(again);
      for (const Node& node : nodes_) AddNode(node);
      add(column_, width());
      cmp(column_, last_start_);
      jle(again, T_NEAR);
      L(done);
      if (width() == 1) break;
      for (const auto& [value, index] : row_sums_) Fold(index);
    }
    for (const auto& [value, index] : row_sums_) {
      const Xbyak::RegExp total = AddressOf(value, sizeof(double));
      vcvtss2sd(Xmm(index), Xmm(index), Xmm(index));
      vaddsd(Xmm(index), Xmm(index), ptr[total]);
      vmovsd(ptr[total], Xmm(index));
    }
  }

  void AddStepToNextRow(const Memory& operand) {
    if (!operand.varies_by_row) return;
    if (operand.pointer) return add(*operand.pointer, operand.RowBytes(*this));
    mov(rax, operand.RowBytes(*this));
    add(operand.Data(*this), rax);
  }

  // What comes from memory is loaded again for each use, which costs less than running out of
  // registers would.
  void AddNode(const Node& node) {
    std::vector<Xmm> inputs;
    std::vector<int> released;
    for (const ValueId input : node.inputs) {
      if (held_.contains(input)) {
        inputs.push_back(Vector(held_[input]));
        continue;
      }
      const DType dtype = body_.values[input].dtype;
      inputs.push_back(Vector(released.emplace_back(Allocate())));
      Load(inputs.back(), AddressOf(input, SizeOf(dtype)), dtype,
           !operands_.at(input).varies_by_column);
    }
    const ValueId result = node.outputs[0];
    const DType dtype = body_.values[result].dtype;
    const Xmm out = Vector(held_[result] = Allocate());
    if (row_sums_.contains(result)) {
      vaddps(Vector(row_sums_[result]), Vector(row_sums_[result]), inputs[0]);
    } else if (IsSumNode(node)) {
      Load(out, AddressOf(result, sizeof(float)), dtype, /*repeats=*/false);
      vaddps(out, out, inputs[0]);
    } else {
      Find(body_, node)(*this, out, inputs);
    }
    if (operands_.contains(result) && !row_sums_.contains(result))
      Store(AddressOf(result, SizeOf(dtype)), out, dtype);
    std::erase_if(held_, [&](const auto& entry) {
      if (last_reader_[entry.first] == &node) released.push_back(entry.second);
      return last_reader_[entry.first] == &node;
    });
    free_.insert(free_.end(), released.begin(), released.end());
  }

  // The first three are the function's arguments.
  const Xbyak::Reg64 tiles_ = rdi, rows_ = rsi, columns_ = rdx, column_ = rcx, last_start_ = r8;

  // All these are used only by the constructor.
  const Graph& body_;
  std::span<const Node> nodes_;
  std::map<ValueId, Memory> operands_;
  std::map<ValueId, const Node*> last_reader_;
  std::map<ValueId, int> held_, row_sums_;  // Their vector registers.
  std::vector<int> free_;
};

}  // namespace

// The sanitizers cannot check generated code.
bool Chain::IsAvailable() {
  return !kIsSanitized && Tuning::ForThisProcessor().generated_lanes > 0 &&
         IsEnabled("generate-code");
}

bool Chain::Takes(const Graph& body, const Node& node) {
  if (IsSumNode(node)) return body.values[node.inputs[0]].dtype == DType::kFloat32;
  return VectorAssembler::Find(body, node) != nullptr;
}

std::shared_ptr<const Chain> Chain::Compile(const Graph& body, std::span<const Node> nodes,
                                            const std::vector<ChainOperand>& operands) {
  constexpr size_t kMostCached = 1024;
  static auto* const cache = new LruCache<std::string, Chain>(kMostCached);
  const int lanes = Tuning::ForThisProcessor().generated_lanes;
  std::string key = std::to_string(lanes);
  for (const Node& node : nodes) {
    key += Format(";{} {} {}", node.op, node.outputs[0], Name(body.values[node.outputs[0]].dtype));
    for (const ValueId input : node.inputs)
      key += Format(" {} {}", input, Name(body.values[input].dtype));
  }
  for (const auto [value, by_row, by_column] : operands)
    key += Format(",{} {} {}", value, by_row, by_column);
  std::shared_ptr<const Chain> chain = cache->GetOrMake(key, [&] {
    auto made = std::make_shared<Chain>();
    try {
      const auto code = std::make_shared<const ChainAssembler>(body, nodes, operands, lanes);
      made->entry_ = code->getCode<decltype(entry_)>();
      made->code_ = code;
    } catch (const Xbyak::Error& error) {
      if (IsDebugging("log"))
        std::fputs(Format("ortt: no code is generated for a chain: {}\n", error.what()).c_str(),
                   stderr);
    }
    return made;
  });
  return chain->entry_ ? chain : nullptr;
}

}  // namespace ortt::cpu

#else

namespace ortt::cpu {

bool Chain::IsAvailable() { return false; }
bool Chain::Takes(const Graph&, const Node&) { return false; }
std::shared_ptr<const Chain> Chain::Compile(const Graph&, std::span<const Node>,
                                            const std::vector<ChainOperand>&) {
  return nullptr;
}

}  // namespace ortt::cpu

#endif
