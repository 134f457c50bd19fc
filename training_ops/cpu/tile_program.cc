#include "training_ops/cpu/tile_program.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/base/convert.h"
#include "training_ops/definitions/primitives.h"

namespace ortt::cpu {
namespace {

TileLoop WhereLoop(DType dtype) {
  if (dtype == DType::kFloat32) return FindFloatWhere();
  return VisitWidth(dtype, []<typename T>(T) -> TileLoop {
    return [](const void* a, const void* b, const void* c, void* out, int64_t count) {
      ORTT_INDEPENDENT
      for (int64_t i = 0; i < count; ++i) {
        const T yes = static_cast<const T*>(b)[i];
        const T no = static_cast<const T*>(c)[i];
        static_cast<T*>(out)[i] = static_cast<const uint8_t*>(a)[i] != 0 ? yes : no;
      }
    };
  });
}

TileLoop BitCastLoop(DType dtype) {
  return VisitWidth(dtype, []<typename T>(T) -> TileLoop {
    return [](const void* a, const void*, const void*, void* out, int64_t count) {
      std::memmove(out, a, count * sizeof(T));
    };
  });
}

// A half type has loops to and from float32 and float64 only. Other casts are lowered to two steps.
template <DType kHalf>
TileLoop HalfLoop(DType from, DType to) {
  const DType other = from == kHalf ? to : from;
  if (!IsFloat(other) || IsHalf(other)) return nullptr;
  return VisitFloat(other, [&]<typename T>(T) {
    const auto widen = [](uint16_t bits) -> T { return FromHalf(kHalf, bits); };
    const auto narrow = [](T x) { return ToHalf(kHalf, x); };
    return from == kHalf ? LoopOf<decltype(widen), uint16_t>() : LoopOf<decltype(narrow), T>();
  });
}

TileLoop CastLoop(DType from, DType to) {
  using enum DType;
  if (const TileLoop fast = FindVectorCast(from, to)) return fast;
  if (from == kFloat16 || to == kFloat16) return HalfLoop<kFloat16>(from, to);
  if (from == kBFloat16 || to == kBFloat16) return HalfLoop<kBFloat16>(from, to);
  return Visit(to, [=]<typename To>(To) {
    return ScalarLoops([](auto x) { return Convert<To>(x); }).find(from);
  });
}

class ProgramWriter {
 public:
  ProgramWriter(const Graph& body, const LoopNest& nest, bool generates_code, TileProgram& program)
      : body_(body), nest_(nest), program_(program), needs_tile_(body.values.size()) {
    const size_t values = body.values.size();
    program.instructions.clear();
    program.summed.assign(body.outputs.size(), kNoValue);
    program.homes.assign(values, Home::kTile);
    program.registers = program.written = program.last_read = std::vector<int>(values, -1);
    program.register_count = 0;
    for (const ValueInfo& value : body.values)
      program.widest_element = std::max(program.widest_element, SizeOf(value.dtype));
    for (size_t index = 0; generates_code && index < body.inputs.size(); ++index) {
      const int64_t stride = nest.column_stride(index);
      if (stride == 0 || stride == 1) program.homes[body.inputs[index]] = Home::kStrided;
    }
    for (const Node& node : body.nodes) Classify(node, generates_code && Chain::Takes(body, node));
  }

  // False if a chain could not be compiled.
  bool Write() && {
    for (size_t index = 0; index < body_.inputs.size(); ++index) {
      const bool is_dense = nest_.column_stride(index) == 1 &&
                            (nest_.rows() == 1 || nest_.row_stride(index) == nest_.columns());
      if (needs_tile_[body_.inputs[index]] && !is_dense)
        program_.registers[body_.inputs[index]] = program_.register_count++;
    }
    for (int first = 0, end = 0; first < std::ssize(body_.nodes); first = end) {
      end = first + 1;
      while (is_chained_[first] && end < std::ssize(body_.nodes) && is_chained_[end]) ++end;
      if (!is_chained_[first]) {
        AddLoop(first);
      } else if (!AddChain(first, end)) {
        return false;
      }
    }
    return true;
  }

 private:
  using Home = TileProgram::Home;

  // The value's index among the nest's operands, or their number if it is not one.
  size_t InNest(ValueId value) const {
    const auto input = std::ranges::find(body_.inputs, value);
    if (input != body_.inputs.end()) return input - body_.inputs.begin();
    return body_.inputs.size() + (std::ranges::find(body_.outputs, value) - body_.outputs.begin());
  }
  bool IsTemporary(ValueId value) const { return InNest(value) == nest_.strides.size(); }

  void Classify(const Node& node, bool is_chained) {
    const auto index = static_cast<int>(is_chained_.size());
    const ValueId output = node.outputs[0];
    const bool is_sum = node.op == "ortt::SumToShape";
    if (is_sum) {
      const Dims& strides = nest_.strides[InNest(output)];
      const bool keeps_only_columns = std::ranges::count(strides, 0) + 1 == std::ssize(strides);
      is_chained = is_chained && (strides.back() == 0 || keeps_only_columns);
      if (is_chained)
        program_.homes[output] = strides.back() == 0 ? Home::kRowSums : Home::kColumnSums;
      program_.summed[InNest(output) - body_.inputs.size()] = node.inputs[0];
    }
    is_chained_.push_back(is_chained);
    program_.written[output] = index;
    for (const ValueId input : node.inputs) {
      int& last = program_.last_read[input];
      last = std::max(last, is_sum && !is_chained ? INT32_MAX : index);
      if (!is_chained || program_.homes[input] == Home::kTile) needs_tile_[input] = true;
    }
  }

  void GiveRegister(ValueId value) {
    if (!IsTemporary(value)) return;
    program_.registers[value] =
        free_.empty() ? program_.register_count++ : free_.extract(free_.begin()).value();
  }

  void ReleaseIfDead(ValueId value, int end) {
    if (IsTemporary(value) && program_.last_read[value] < end)
      free_.insert(program_.registers[value]);
  }

  void AddLoop(int index) {
    const Node& node = body_.nodes[index];
    if (node.op == "ortt::SumToShape") return;  // The kernel does these last.
    const ValueId output = node.outputs[0];
    TileProgram::Instruction& instruction = program_.instructions.emplace_back();
    instruction.loop = FindLoop(node.op, node.attributes, body_.values[node.inputs.back()].dtype,
                                body_.values[output].dtype);
    instruction.output = output;
    for (size_t slot = 0; slot < instruction.inputs.size(); ++slot)
      instruction.inputs[slot] = node.inputs[std::min(slot, node.inputs.size() - 1)];
    const auto release_inputs = [&](bool of_same_width) {
      for (const ValueId input : node.inputs) {
        const bool same = SizeOf(body_.values[input].dtype) == SizeOf(body_.values[output].dtype);
        if (same == of_same_width) ReleaseIfDead(input, index + 1);
      }
    };
    // A loop can write over an input only if both have elements of the same size.
    release_inputs(/*of_same_width=*/true);
    GiveRegister(output);
    release_inputs(/*of_same_width=*/false);
  }

  bool AddChain(int first, int end) {
    const auto nodes = std::span(body_.nodes).first(end).subspan(first);
    std::set<ValueId> read, results;
    for (const Node& node : nodes) {
      for (const ValueId input : node.inputs) {
        if (program_.written[input] < first) read.insert(input);
      }
      const ValueId output = node.outputs[0];
      if (!IsTemporary(output) || program_.last_read[output] >= end) results.insert(output);
    }
    TileProgram::Instruction& instruction = program_.instructions.emplace_back();
    for (const ValueId value : results) GiveRegister(value);
    for (const ValueId value : read) ReleaseIfDead(value, end);
    read.merge(results);
    for (const ValueId value : read) {
      const bool is_tile = program_.homes[value] == Home::kTile;
      instruction.operands.push_back({value, is_tile || nest_.row_stride(InNest(value)) != 0,
                                      is_tile || nest_.column_stride(InNest(value)) != 0});
    }
    instruction.chain = Chain::Compile(body_, nodes, instruction.operands);
    return instruction.chain != nullptr;
  }

  const Graph& body_;
  const LoopNest& nest_;
  TileProgram& program_;
  std::vector<bool> is_chained_;  // For each node.
  std::vector<bool> needs_tile_;  // For each value.
  std::set<int> free_;
};

}  // namespace

TileLoop FindLoop(const std::string& op, const Attributes& attributes, DType input, DType output) {
  if (op == "Cast") return CastLoop(input, output);
  if (op == "BitCast") return BitCastLoop(input);
  if (op == "Where") return WhereLoop(input);
  const Primitive* primitive = FindPrimitive(op, attributes);
  if (!primitive) return FindMergedLoop(op);
  if (input == DType::kFloat32 && primitive->vector) return primitive->vector;
  return primitive->scalar.find(input);
}

TileProgram::TileProgram(const Graph& body, const LoopNest& nest, bool generates_code) {
  if (!generates_code || !ProgramWriter(body, nest, /*generates_code=*/true, *this).Write())
    ProgramWriter(body, nest, /*generates_code=*/false, *this).Write();
}

}  // namespace ortt::cpu
