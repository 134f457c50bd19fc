#include "python/torch_lender.h"

#include "python/conversions.h"
#include "python/dlpack.h"
#include "python/torch_tenancy.h"
#include "training_ops/host/lender.h"

namespace nb = nanobind;

namespace ortt::python {
namespace {

class TorchLender final : public Lender {
 public:
  TorchLender(const Environment& environment, nb::callable lend, nb::callable view)
      : crossing_(environment), lend_(Share(std::move(lend))), view_(Share(std::move(view))) {}

  Function Lend(const std::string& name, const Settings& settings,
                const std::vector<Layout>& results) const override {
    const nb::gil_scoped_acquire gil;
    nb::list layouts;
    for (const Layout& layout : results)
      layouts.append(nb::make_tuple(layout.shape, layout.strides));
    return [function = Share(nb::handle(lend_.get())(name, settings, layouts)),
            crossing = crossing_, view = view_](const Tensors& inputs) {
      const nb::gil_scoped_acquire calling;
      nb::list tensors;
      for (const Tensor& input : inputs)
        tensors.append((input.memory() ? Crossing(crossing) : Crossing()).Give(input));
      std::vector<std::shared_ptr<void>> blocks;
      for (const nb::handle result : nb::handle(function.get())(*tensors))
        blocks.push_back(HoldStorage(result, view));
      return blocks;
    };
  }

 private:
  Crossing crossing_;
  std::shared_ptr<PyObject> lend_, view_;
};

}  // namespace

Environment BorrowingFromTorch(const Environment& environment, nb::callable lend,
                               nb::callable view) {
  Environment result = environment;
  auto& provider =
      *std::ranges::find_if(result.providers, [](const auto& p) { return p->device(); });
  provider = Borrowing(
      provider, std::make_shared<TorchLender>(environment, std::move(lend), std::move(view)));
  return result;
}

}  // namespace ortt::python
