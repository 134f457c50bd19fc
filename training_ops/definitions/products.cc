// Matrix products.
#include <utility>

#include "training_ops/definitions/definitions.h"
#include "training_ops/definitions/formulas.h"

namespace ortt {
namespace {

using G = const Backward&;

// A vector is a row on the left of a product, and a column on the right.
Dims AsLeft(const Dims& shape) { return shape.size() == 1 ? Dims{1, shape[0]} : shape; }
Dims AsRight(const Dims& shape) { return shape.size() == 1 ? Dims{shape[0], 1} : shape; }

// The shape of a product, with the axes that vectors were given still in it.
Dims FullShape(const Dims& left, const Dims& right) {
  ORTT_CHECK(!left.empty() && !right.empty(), "a scalar cannot be multiplied as a matrix");
  const Dims a = AsLeft(left);
  const Dims b = AsRight(right);
  ORTT_CHECK(a.back() == b[b.size() - 2], "the shapes {} and {} cannot be multiplied",
             ToString(left), ToString(right));
  return Join(BroadcastShapes(SubDims(a, 0, -2), SubDims(b, 0, -2)),
              Dims{a[a.size() - 2], b.back()});
}

Dims ProductShape(const Call& c) {
  CheckSameType(c.inputs);
  Dims shape = FullShape(c[0].shape(), c[1].shape());
  if (c[0].rank() == 1) shape.erase(shape.end() - 2);
  if (c[1].rank() == 1) shape.pop_back();
  return shape;
}

Value SwapLastAxes(Value x) {
  Dims order = Iota(x.rank());
  std::swap(order[order.size() - 2], order.back());
  return Transpose(x, order);
}

Value AsRows(Value x) { return Reshape(x, {Product(SubDims(x.shape(), 0, -1)), x.shape().back()}); }

// Kernels see only matrices and batches of them, with something to add up.
Values SimplifyProduct(const Call& c) {
  const Dims shape = ProductShape(c);
  if (c[0].shape().back() == 0) return {Expand(ScalarLike(c[0], 0), c.builder->Integers(shape))};
  if (c[0].rank() > 1 && c[1].rank() > 1) return {};
  const Value a = Reshape(c[0], AsLeft(c[0].shape()));
  return {Reshape(MatMul(a, Reshape(c[1], AsRight(c[1].shape()))), shape)};
}

Values LeftGradient(const Call& c) {
  const Dims shape = c[2].integers();
  const Value dy = Reshape(c[0], FullShape(shape, c[1].shape()));
  const Value product = MatMul(dy, SwapLastAxes(Reshape(c[1], AsRight(c[1].shape()))));
  return {Reshape(SumToShape(product, AsLeft(shape)), shape)};
}

Values RightGradient(const Call& c) {
  const Dims shape = c[2].integers();
  Value dy = Reshape(c[0], FullShape(c[1].shape(), shape));
  Value a = Reshape(c[1], AsLeft(c[1].shape()));
  if (shape.size() <= 2) {  // The sum over the batch becomes part of one product.
    dy = AsRows(dy);
    a = AsRows(a);
  }
  return {Reshape(SumToShape(MatMul(SwapLastAxes(a), dy), AsRight(shape)), shape)};
}

Values Gemm(const Call& c) {
  const auto side = [&](size_t index, const char* flag) {
    return Transpose(c[index], c.attributes.Int(flag, 0) != 0 ? Dims{1, 0} : Dims{0, 1});
  };
  const Value product =
      MatMul(side(0, "transA"), side(1, "transB")) * c.attributes.Get("alpha", 1.F);
  return {c[2] ? product + c[2] * c.attributes.Get("beta", 1.F) : product};
}

}  // namespace

void DefineProducts(Registry& registry) {
  registry.Add({
      .name = "MatMul",
      .shapes = [](const Call& c) { return Shapes{ProductShape(c)}; },
      .simplify = SimplifyProduct,
      // Each side takes only the other's contents, so a frozen weight saves no activation.
      .gradient = [](G g) -> Values {
        return {Op("ortt::MatMulGradA", {g.dy, g[1], ShapeOf(g[0])}),
                Op("ortt::MatMulGradB", {g.dy, g[0], ShapeOf(g[1])})};
      },
  });
  registry.Add({.name = "ortt::MatMulGradA", .size_inputs = {2}, .lower = LeftGradient});
  registry.Add({.name = "ortt::MatMulGradB", .size_inputs = {2}, .lower = RightGradient});
  registry.Add({.name = "Gemm", .since = 7, .expand = Gemm});
}

}  // namespace ortt
