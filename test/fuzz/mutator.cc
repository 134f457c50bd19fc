#include "test/fuzz/mutator.h"

#include <onnx/onnx_pb.h>

#include <array>
#include <cmath>
#include <random>
#include <vector>

namespace ortt::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// One field of a message, or with an `index` one element of a repeated field.
struct FieldRef {
  Message* message;
  const FieldDescriptor* field;
  int index;
};

void FindFields(Message& message, std::vector<FieldRef>& places) {
  constexpr int kMostElements = 8;  // Otherwise tensor contents would get nearly all the mutations.
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool is_nested = field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
    if (!field->is_repeated()) {
      is_nested ? FindFields(*reflection.MutableMessage(&message, field), places)
                : places.push_back({&message, field, -1});
      continue;
    }
    for (int index = 0;
         index < reflection.FieldSize(message, field) && (is_nested || index < kMostElements);
         ++index) {
      places.push_back({&message, field, index});
      if (is_nested) FindFields(*reflection.MutableRepeatedMessage(&message, field, index), places);
    }
  }
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  size_t Below(size_t count) { return random_() % count; }

  void Change(onnx::ModelProto& model) {
    std::vector<FieldRef> places;
    FindFields(model, places);
    if (places.empty()) return;
    // Prefer numeric fields, since a model with a mutated name is usually refused early.
    FieldRef place = places[Below(places.size())];
    for (int tries = 0; tries < 2 && place.field->cpp_type() == FieldDescriptor::CPPTYPE_STRING;
         ++tries) {
      place = places[Below(places.size())];
    }
    std::erase_if(places, [&](const FieldRef& other) {
      return other.field->cpp_type() != place.field->cpp_type();
    });
    if (place.index >= 0 && Below(4) == 0) return Remove(place);
    Replace(place, places[Below(places.size())], place.index >= 0 && Below(4) == 0);
  }

  // Gives a node the operator and attributes of a donor's node, or appends the donor's node.
  void Splice(onnx::GraphProto& graph, const onnx::GraphProto& donor) {
    if (graph.node().empty() || graph.output().empty() || donor.node().empty()) return;
    const onnx::NodeProto& gift = donor.node(static_cast<int>(Below(donor.node_size())));
    if (Below(2) == 0 || gift.input().empty() || gift.output().empty()) {
      onnx::NodeProto& node = *graph.mutable_node(static_cast<int>(Below(graph.node_size())));
      *node.mutable_attribute() = gift.attribute();
      node.set_op_type(gift.op_type());
      node.set_domain(gift.domain());
      return;
    }
    const std::string suffix = std::to_string(graph.node_size());
    onnx::NodeProto& node = *graph.add_node() = gift;
    for (std::string& name : *node.mutable_output()) name += suffix;
    for (std::string& name : *node.mutable_input()) {
      const auto constant = std::ranges::find(donor.initializer(), name, &onnx::TensorProto::name);
      if (constant == donor.initializer().end()) {
        name = graph.output(0).name();
      } else {
        (*graph.add_initializer() = *constant).set_name(name += suffix);
      }
    }
    graph.mutable_output(0)->set_name(node.output(0));
  }

 private:
  int64_t Integer(int64_t old) {
    constexpr std::array<int64_t, 12> kEdges = {64,
                                                65,
                                                255,
                                                1000,
                                                65536,
                                                INT32_MAX,
                                                int64_t{1} << 31,
                                                int64_t{1} << 32,
                                                int64_t{1} << 55,
                                                int64_t{1} << 62,
                                                INT64_MAX,
                                                INT64_MAX - 1};
    const size_t choice = Below(8);
    if (choice < 4) return static_cast<int64_t>(Below(22)) % (choice < 2 ? 6 : 22) - 2;
    if (choice < 6) return static_cast<int64_t>(static_cast<uint64_t>(old) + Below(5) - 2);
    const int64_t edge = kEdges[Below(kEdges.size())];
    return Below(3) == 0 ? -edge - 1 : edge;
  }

  double Real() {
    constexpr std::array<double, 8> kEdges = {0, 1e-30, 0.5, 1, 3, 1e30, INFINITY, NAN};
    return kEdges[Below(kEdges.size())] * (Below(3) == 0 ? -1 : 1);
  }

  static void Remove(const FieldRef& place) {
    const auto& [message, field, first] = place;
    const auto& reflection = *message->GetReflection();
    for (int index = first + 1; index < reflection.FieldSize(*message, field); ++index) {
      reflection.SwapElements(message, field, index - 1, index);
    }
    reflection.RemoveLast(message, field);
  }

  // Mutates `place`, using `other` of the same type. With `appends`, adds an element instead.
  void Replace(const FieldRef& place, const FieldRef& other, bool appends) {
    const auto& [message, field, index] = place;
    const auto& reflection = *message->GetReflection();
    using Reflection = google::protobuf::Reflection;
    const auto read = [&](const FieldRef& from, auto single, auto repeated) {
      const Reflection& own = *from.message->GetReflection();
      return from.index < 0 ? (own.*single)(*from.message, from.field)
                            : (own.*repeated)(*from.message, from.field, from.index);
    };
#define ORTT_WRITE(Type, value)                                  \
  return index < 0 ? reflection.Set##Type(message, field, value) \
         : appends ? reflection.Add##Type(message, field, value) \
                   : reflection.SetRepeated##Type(message, field, index, value)
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT64:
        ORTT_WRITE(Int64,
                   Integer(read(place, &Reflection::GetInt64, &Reflection::GetRepeatedInt64)));
      case FieldDescriptor::CPPTYPE_INT32:
        ORTT_WRITE(Int32, static_cast<int32_t>(Integer(1)));
      case FieldDescriptor::CPPTYPE_FLOAT:
        ORTT_WRITE(Float, static_cast<float>(Real()));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        ORTT_WRITE(Double, Real());
      case FieldDescriptor::CPPTYPE_ENUM:
        ORTT_WRITE(Enum, field->enum_type()->value(
                             static_cast<int>(Below(field->enum_type()->value_count()))));
      case FieldDescriptor::CPPTYPE_STRING:
        ORTT_WRITE(String, Below(4) == 0 ? std::string()
                                         : read(other, &Reflection::GetString,
                                                &Reflection::GetRepeatedString));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return reflection.AddMessage(message, field)
            ->CopyFrom(reflection.GetRepeatedMessage(*message, field, index));
      default:
        return;
    }
#undef ORTT_WRITE
  }

  std::mt19937_64 random_;
};

}  // namespace

std::optional<std::string> Mutated(std::string_view bytes, std::string_view donor, unsigned seed) {
  onnx::ModelProto model, other;
  if (!model.ParseFromString(bytes) || !other.ParseFromString(donor)) return std::nullopt;
  Mutator mutator(seed);
  if (other.has_graph()) {
    mutator.Splice(*model.mutable_graph(), other.graph());
  } else {
    mutator.Change(model);
  }
  return model.SerializeAsString();
}

}  // namespace ortt::fuzz
