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

TileProgram::TileProgram(const Graph& body, const std::vector<bool>& is_direct)
    : summed(body.outputs.size(), kNoValue),
      registers(body.values.size(), -1),
      written(body.values.size(), -1),
      last_read(body.values.size(), -1) {
  const auto output_index = [&](ValueId value) {
    return std::ranges::find(body.outputs, value) - body.outputs.begin();
  };
  for (const Node& node : body.nodes) {
    const ValueId output = node.outputs[0];
    if (node.op == "ortt::SumToShape") {
      summed[output_index(output)] = node.inputs[0];
      last_read[node.inputs[0]] = INT32_MAX;
      continue;
    }
    written[output] = static_cast<int>(instructions.size());
    Instruction& instruction = instructions.emplace_back();
    instruction.loop = FindLoop(node.op, node.attributes, body.values[node.inputs.back()].dtype,
                                body.values[output].dtype);
    instruction.output = output;
    for (size_t slot = 0; slot < instruction.inputs.size(); ++slot) {
      const ValueId input = instruction.inputs[slot] =
          node.inputs[std::min(slot, node.inputs.size() - 1)];
      last_read[input] = std::max(last_read[input], written[output]);
    }
  }

  for (const ValueInfo& value : body.values) {
    widest_element = std::max(widest_element, SizeOf(value.dtype));
  }
  for (size_t index = 0; index < body.inputs.size(); ++index) {
    if (!is_direct[index]) registers[body.inputs[index]] = register_count++;
  }
  std::set<int> free;
  for (const Instruction& instruction : instructions) {
    const ValueId output = instruction.output;
    const auto release_inputs = [&](bool of_same_width) {
      for (const ValueId input : instruction.inputs) {
        const bool same = SizeOf(body.values[input].dtype) == SizeOf(body.values[output].dtype);
        if (same != of_same_width || written[input] < 0 || registers[input] < 0) continue;
        if (last_read[input] == written[output]) free.insert(registers[input]);
      }
    };
    // A loop can write over an input only if both have elements of the same size.
    release_inputs(/*of_same_width=*/true);
    if (output_index(output) == std::ssize(body.outputs)) {
      registers[output] = free.empty() ? register_count++ : free.extract(free.begin()).value();
    }
    release_inputs(/*of_same_width=*/false);
  }
}

}  // namespace ortt::cpu
