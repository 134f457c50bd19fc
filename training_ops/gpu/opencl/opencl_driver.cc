#include "training_ops/gpu/opencl/opencl_driver.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "training_ops/gpu/opencl/clblast.h"
#include "training_ops/gpu/pool.h"

namespace ortt::gpu {
namespace {

// Contraction to fused multiply-add is off, so that results are rounded as on the CPU.
constexpr const char* kDialect = R"(
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL __kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void
#define FUNCTION static
#define GLOBAL __global
#define LOCAL __local
#define PARAMETER(name) __global char* name##_buffer, const long name##_offset
#define ADDRESS(name) (name##_buffer + name##_offset)
#define GROUP_IN_LAUNCH get_group_id(0)
#define LANE ((I)get_local_id(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GLOBAL_BARRIER barrier(CLK_GLOBAL_MEM_FENCE)
#define UNROLL
#define COMBINE_TEAM(value, COMBINE, shared, step)                                       \
  shared[LANE] = value;                                                                  \
  BARRIER;                                                                               \
  for (I reach = along / 2; reach > 0; reach /= 2) {                                     \
    if (member < reach) shared[LANE] = COMBINE(shared[LANE], shared[LANE + reach * step]); \
    BARRIER;                                                                             \
  }                                                                                      \
  value = shared[LANE - member * step];                                                  \
  BARRIER
)";

template <typename Signature, typename... Args>
auto Create(const Function<Signature>& function, Args... args) {
  cl_int status = CL_SUCCESS;
  const auto made = function(args..., &status);
  Check(function.name(), status);
  return made;
}

// Calls an OpenCL query twice: first for the length of a list, and then for its contents.
template <typename Element, typename Count, typename Query>
std::vector<Element> ListFrom(Query query) {
  Count count = 0;
  if (query(0, nullptr, &count) != CL_SUCCESS) return {};
  std::vector<Element> list(count);
  if (count > 0) Check("a query", query(count, list.data(), nullptr));
  return list;
}

struct Hardware {
  template <typename T>
  T Get(cl_device_info what) const {
    T value{};
    Do(api->clGetDeviceInfo, id, what, sizeof(T), &value, nullptr);
    return value;
  }

  std::string Text(cl_device_info what) const {
    std::vector<char> text = ListFrom<char, size_t>(
        [&](auto... rest) { return api->clGetDeviceInfo(id, what, rest...); });
    text.push_back(0);
    return text.data();
  }

  int64_t Lanes() const {
    const size_t along_first_axis = Get<std::array<size_t, 16>>(CL_DEVICE_MAX_WORK_ITEM_SIZES)[0];
    return static_cast<int64_t>(std::bit_floor(
        std::min({size_t{kLanes}, along_first_axis, Get<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE)})));
  }

  // On mobile GPUs, the more registers a kernel uses, the smaller its work-groups must be.
  bool CanRun(cl_kernel kernel, int64_t lanes) const {
    const auto ask = [&](cl_kernel_work_group_info what, auto value) {
      Do(api->clGetKernelWorkGroupInfo, kernel, id, what, sizeof(value), &value, nullptr);
      return value;
    };
    return ask(CL_KERNEL_WORK_GROUP_SIZE, size_t{}) >= static_cast<size_t>(lanes) &&
           ask(CL_KERNEL_LOCAL_MEM_SIZE, cl_ulong{}) <= Get<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE);
  }

  const OpenClApi* api;
  cl_device_id id;
};

Hardware ChooseHardware(const OpenClApi& api) {
  const char* variable = std::getenv("ORTT_OPENCL_DEVICE");
  const std::string wanted = variable ? variable : "";
  std::vector<Hardware> fitting;
  std::string names;
  for (cl_platform_id platform : ListFrom<cl_platform_id, cl_uint>(api.clGetPlatformIDs)) {
    const auto devices = [&](auto... rest) {
      return api.clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, rest...);
    };
    for (cl_device_id id : ListFrom<cl_device_id, cl_uint>(devices)) {
      const Hardware device = {&api, id};
      const std::string name = device.Text(CL_DEVICE_NAME);
      names += Format("{}'{}'", names.empty() ? "" : ", ", name);
      if (name.find(wanted) != name.npos) fitting.push_back(device);
    }
  }
  if (names.empty()) {
    Fail<ErrorKind::kUnsupported>(
        "the opencl provider found no OpenCL device. Install a GPU's OpenCL driver, or PoCL for "
        "the CPU");
  }
  if (fitting.empty()) {
    Fail<ErrorKind::kUnsupported>(
        "none of the OpenCL devices {} has a name that contains '{}' "
        "(ORTT_OPENCL_DEVICE)",
        names, wanted);
  }
  const auto gpu = std::ranges::find_if(fitting, [](const Hardware& device) {
    return (device.Get<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_GPU) != 0;
  });
  return gpu == fitting.end() ? fitting[0] : *gpu;
}

// OpenCL buffers are opaque handles, but plans work with pointers. So each buffer gets a range of
// fake addresses, in a region that no process can map.
class Addresses {
 public:
  void* Add(cl_mem buffer, int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const uint64_t start = std::exchange(next_, next_ + bytes + kAlignment);
    buffers_[start] = buffer;
    return reinterpret_cast<void*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  cl_mem Remove(void* start) {
    const std::scoped_lock lock(mutex_);
    return buffers_.extract(reinterpret_cast<uint64_t>(start)).mapped();
  }

  Place Find(uint64_t address) {
    const std::scoped_lock lock(mutex_);
    const auto after = buffers_.upper_bound(address);
    ORTT_CHECK(after != buffers_.begin(), "a tensor is not on the OpenCL device");
    const auto& [start, buffer] = *std::prev(after);
    return {buffer, static_cast<cl_long>(address - start)};
  }
  Place Find(const void* address) { return Find(reinterpret_cast<uint64_t>(address)); }

 private:
  std::mutex mutex_;
  std::map<uint64_t, cl_mem> buffers_;
  uint64_t next_ = uint64_t{1} << 61;
};

// The driver lives until the process exits, so buffers are the only resource that it releases.
class OpenClDriver final : public Driver {
 public:
  Capabilities capabilities() const override {
    return {
        .provider = "opencl",
        .has_doubles = device_.Text(CL_DEVICE_EXTENSIONS).find("cl_khr_fp64") != std::string::npos,
        .argument_bytes = static_cast<int64_t>(device_.Get<size_t>(CL_DEVICE_MAX_PARAMETER_SIZE)),
        .lanes = device_.Lanes()};
  }

  std::shared_ptr<void> Allocate(int64_t bytes) override {
    return pool_.Allocate(bytes, shared_from_this());
  }
  void Trim() override { pool_.Trim(); }
  void Synchronize() override { Do(api_.clFinish, queue_); }

  void Write(const void* host, void* device, int64_t bytes) override {
    auto [buffer, offset] = addresses_.Find(device);
    Do(api_.clEnqueueWriteBuffer, queue_, buffer, CL_TRUE, offset, bytes, host, 0, nullptr,
       nullptr);
  }

  void Read(const void* device, void* host, int64_t bytes) override {
    auto [buffer, offset] = addresses_.Find(device);
    Do(api_.clEnqueueReadBuffer, queue_, buffer, CL_TRUE, offset, bytes, host, 0, nullptr, nullptr);
  }

  // The bytes outlive the read even if nobody waits for it.
  PendingRead ReadLater(const void* device, int64_t bytes) override {
    auto [buffer, offset] = addresses_.Find(device);
    const auto contents = std::make_shared<std::string>(bytes, '\0');
    cl_event event = nullptr;
    Do(api_.clEnqueueReadBuffer, queue_, buffer, CL_FALSE, offset, bytes, contents->data(), 0,
       nullptr, &event);
    const std::shared_ptr<void> owner(event, [this, contents, event](void*) {
      api_.clWaitForEvents(1, &event);
      api_.clReleaseEvent(event);
    });
    return [this, owner, contents, event](void* host) {
      Do(api_.clWaitForEvents, 1, &event);
      contents->copy(static_cast<char*>(host), contents->size());
    };
  }

  void Clear(void* device, int64_t bytes) override {
    auto [buffer, offset] = addresses_.Find(device);
    const uint32_t zero = 0;
    Do(api_.clEnqueueFillBuffer, queue_, buffer, &zero, sizeof(zero), offset, bytes, 0, nullptr,
       nullptr);
  }

  std::vector<void*> Compile(const std::string& source, std::span<const std::string> names,
                             int64_t lanes) override {
    const std::string whole = kDialect + source;
    const char* text = whole.c_str();
    cl_program program = Create(api_.clCreateProgramWithSource, context_, 1, &text, nullptr);
    const bool rounds = (device_.Get<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
                         CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    const cl_int status = api_.clBuildProgram(
        program, 1, &device_.id, rounds ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w",
        nullptr, nullptr);
    if (status == CL_BUILD_PROGRAM_FAILURE) {
      const std::vector<char> log = ListFrom<char, size_t>([&](auto... rest) {
        return api_.clGetProgramBuildInfo(program, device_.id, CL_PROGRAM_BUILD_LOG, rest...);
      });
      Fail("the OpenCL compiler refused a generated kernel: {}",
           std::string(log.begin(), log.end()));
    }
    Check(api_.clBuildProgram.name(), status);
    std::vector<void*> kernels;
    for (const std::string& name : names) {
      cl_kernel kernel = Create(api_.clCreateKernel, program, name.c_str());
      kernels.push_back(device_.CanRun(kernel, lanes) ? kernel : nullptr);
    }
    return kernels;
  }

  void Launch(void* handle, int64_t groups, int64_t lanes,
              std::span<const Argument> arguments) override {
    FinishBeforeExit();
    auto* const kernel = static_cast<cl_kernel>(handle);
    const std::scoped_lock lock(launching_);  // Arguments are stored in the shared kernel object.
    cl_uint position = 0;
    for (const auto& [bits, bytes, is_address, contents] : arguments) {
      if (is_address) {
        const Place place = addresses_.Find(bits);
        Do(api_.clSetKernelArg, kernel, position++, sizeof(cl_mem),
           static_cast<const void*>(&place.buffer));
        Do(api_.clSetKernelArg, kernel, position++, sizeof(cl_long), &place.offset);
      } else {
        Do(api_.clSetKernelArg, kernel, position++, bytes, &bits);
      }
    }
    const size_t group = lanes, threads = groups * lanes;
    Do(api_.clEnqueueNDRangeKernel, queue_, kernel, 1, nullptr, &threads, &group, 0, nullptr,
       nullptr);
  }

  void Multiply(const Multiplication& x, const Factors& at) override {
    FinishBeforeExit();
    blas_.Multiply(queue_, x, addresses_.Find(at.a), addresses_.Find(at.b), addresses_.Find(at.c));
  }

 private:
  // PoCL compiles on its own threads, and crashes if its static objects are destroyed meanwhile.
  // Thread-local objects are destroyed before static ones, so one of those waits for the queue.
  void FinishBeforeExit() {
    thread_local const std::shared_ptr<void> finisher(
        nullptr, [this, self = shared_from_this()](void*) { api_.clFinish(queue_); });
  }

  void* Acquire(int64_t bytes) {
    cl_int status = CL_SUCCESS;
    cl_mem buffer = api_.clCreateBuffer(context_, CL_MEM_READ_WRITE, bytes, nullptr, &status);
    if (IsOutOfMemory(status)) return nullptr;
    Check(api_.clCreateBuffer.name(), status);
    return addresses_.Add(buffer, bytes);
  }

  OpenClApi api_;
  Hardware device_ = ChooseHardware(api_);
  ClBlast blas_;
  cl_context context_ = Create(api_.clCreateContext, nullptr, 1, &device_.id, nullptr, nullptr);
  cl_command_queue queue_ = Create(api_.clCreateCommandQueue, context_, device_.id, 0);
  std::mutex launching_;
  Addresses addresses_;
  // Releasing fails only for an invalid handle. OpenCL keeps a buffer until its queued uses finish.
  Pool pool_{"the OpenCL device", [this](int64_t bytes) { return Acquire(bytes); },
             [this](void* block) { api_.clReleaseMemObject(addresses_.Remove(block)); }};
};

}  // namespace

std::shared_ptr<Driver> OpenOpenCl() { return std::make_shared<OpenClDriver>(); }

}  // namespace ortt::gpu
