#include "training_ops/gpu/job.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "core/base/switches.h"
#include "training_ops/gpu/dialect.h"

namespace ortt::gpu {
namespace {

// A job, and which kernel call's arguments it reads.
struct Member {
  std::shared_ptr<const Job> job;
  size_t call = 0;
};

uint64_t AddressOf(const Job::Parameter& parameter, const KernelArgs& args) {
  return reinterpret_cast<uint64_t>(parameter.operand->In(args));
}

bool IsAligned(const Job& job, const KernelArgs& args) {
  return std::ranges::all_of(job.parameters, [&](const Job::Parameter& parameter) {
    return parameter.alignment == 1 || AddressOf(parameter, args) % parameter.alignment == 0;
  });
}

bool IsIdle(const Job& job, const KernelArgs& args) {
  return job.is_copy && AddressOf(job.parameters[0], args) == AddressOf(job.parameters[1], args);
}

// Without the alignment, a compiler reads a vector one element at a time.
std::string WithAlignment(const std::string& body, bool is_aligned) {
  return Format("#define ALIGNED(bytes) {}\n{}\n#undef ALIGNED\n",
                is_aligned ? "__attribute__((aligned(bytes)))" : "", body);
}

std::string TextOf(const Job& job, bool is_aligned) {
  std::string list;
  for (const Job::Parameter& parameter : job.parameters) {
    list += list.empty() ? "" : ", ";
    list += parameter.operand ? Format("PARAMETER({})", parameter.name)
                              : Format("const {} {}", TypeName(parameter.dtype), parameter.name);
  }
  return Format("({}) {{\nconst u32 group = GROUP_IN_LAUNCH;\n{}}}", list,
                WithAlignment(job.body, is_aligned));
}

void LaunchAlone(KernelCache& cache, KernelCache::Entry& entry, const Job& job,
                 const KernelArgs& args) {
  if (IsIdle(job, args)) return;
  std::vector<Argument> arguments;
  arguments.reserve(job.parameters.size());
  for (const Job::Parameter& parameter : job.parameters) {
    arguments.push_back(parameter.operand
                            ? Argument{.bits = AddressOf(parameter, args), .is_address = true}
                            : Argument{parameter.bits, static_cast<int>(SizeOf(parameter.dtype))});
  }
  const int64_t groups = job.grid.Groups(cache.LanesOf(entry));
  cache.Launch(entry, groups, arguments);
}

// The one argument of a shared launch, which fills the 4 KB that CUDA allows. `words` starts with
// the number of jobs. Then each job has a header: the end of its range of work-groups, its kind,
// and where its addresses and its numbers start. The numbers follow the headers.
struct Table {
  static constexpr size_t kAddresses = 192, kWords = 640, kHeader = 2;

  std::array<uint64_t, kAddresses> addresses;
  std::array<uint32_t, kWords> words;
};
static_assert(sizeof(Table) == 4096);

size_t WordsOf(DType dtype) { return SizeOf(dtype) == 8 ? 2 : 1; }

// The job's body, after code that reads its parameters from the table.
std::string CaseOf(const Job& job) {
  std::string code;
  size_t address = 0, word = 0;
  for (const Job::Parameter& parameter : job.parameters) {
    if (parameter.operand) {
      code += Format("PARAMETER({}) = table.addresses[address + {}];\n", parameter.name, address++);
      continue;
    }
    std::string bits = Format("table.words[word + {}]", word++);
    if (WordsOf(parameter.dtype) == 2)
      bits = Format("({} | (u64)table.words[word + {}] << 32)", bits, word++);
    const DType dtype = parameter.dtype;
    code += Format("const {} {} = {}({});\n", TypeName(dtype), parameter.name,
                   dtype == DType::kFloat32   ? "FloatOf"
                   : dtype == DType::kFloat64 ? "DoubleOf"
                                              : "",
                   bits);
  }
  return code + WithAlignment(job.body, /*is_aligned=*/true);
}

// The jobs of one launch.
class Crew {
 public:
  // False if the table has no room for the job. Each kind of job adds to the time to compile.
  bool TryAdd(const Member& member) {
    constexpr size_t kMostKinds = 8;
    size_t addresses = addresses_, words = words_ + Table::kHeader;
    for (const Job::Parameter& parameter : member.job->parameters)
      parameter.operand ? ++addresses : words += WordsOf(parameter.dtype);
    std::string text = CaseOf(*member.job);
    const bool fits = addresses <= Table::kAddresses && words <= Table::kWords &&
                      (kinds_.size() < kMostKinds || kinds_.contains(text));
    if (!fits && !members_.empty()) return false;
    addresses_ = addresses;
    words_ = words;
    kinds_[std::move(text)].push_back(members_.size());
    members_.push_back(member);
    return true;
  }

  // The source depends only on which kinds there are, and not on the order or number of the jobs.
  void Declare(KernelCache& cache) {
    if (members_.size() == 1) {
      entry_ = cache.Declare(members_[0].job->title, TextOf(*members_[0].job, /*is_aligned=*/true));
      kinds_.clear();
      return;
    }
    std::string cases;
    kind_of_.resize(members_.size());
    for (uint32_t kind = 0; const auto& [text, members] : std::exchange(kinds_, {})) {
      for (const size_t member : members) kind_of_[member] = kind;
      cases += Format("if (kind == {}) {{\n{}return;\n}}\n", kind++, text);
    }
    entry_ = cache.Declare("Batch", Format(R"((const Table<{}, {}> table) {{
      u32 job = 0;
      for (u32 end = table.words[0] - 1; job < end;) {{
        const u32 middle = (job + end) / 2;
        if (GROUP_IN_LAUNCH < table.words[1 + 2 * middle]) end = middle; else job = middle + 1;
      }}
      const u32 group = GROUP_IN_LAUNCH - (job == 0 ? 0 : table.words[2 * job - 1]);
      const u32 header = table.words[2 + 2 * job];
      const u32 kind = header >> 24, address = header >> 12 & 0xFFF, word = header & 0xFFF;
      {}}})",
                                           Table::kAddresses, Table::kWords, cases));
  }

  void Launch(KernelCache& cache, std::span<const KernelArgs> calls) const {
    const auto is_aligned = [&](const Member& m) { return IsAligned(*m.job, calls[m.call]); };
    if (!std::ranges::all_of(members_, is_aligned)) {
      for (const Member& member : members_) {
        const Job& job = *member.job;
        LaunchAlone(cache, *cache.Declare(job.title, TextOf(job, is_aligned(member))), job,
                    calls[member.call]);
      }
    } else if (members_.size() == 1) {
      LaunchAlone(cache, *entry_, *members_[0].job, calls[members_[0].call]);
    } else {
      LaunchShared(cache, calls);
    }
  }

 private:
  void LaunchShared(KernelCache& cache, std::span<const KernelArgs> calls) const {
    const int64_t lanes = cache.LanesOf(*entry_);
    Table table{};
    table.words[0] = members_.size();
    int64_t groups = 0;
    size_t address = 0, word = 1 + Table::kHeader * members_.size();
    for (size_t index = 0; index < members_.size(); ++index) {
      const Job& job = *members_[index].job;
      const KernelArgs& args = calls[members_[index].call];
      groups += IsIdle(job, args) ? 0 : job.grid.Groups(lanes);
      table.words[1 + 2 * index] = groups;
      table.words[2 + 2 * index] = kind_of_[index] << 24 | address << 12 | word;
      for (const Job::Parameter& parameter : job.parameters) {
        if (parameter.operand) {
          table.addresses[address++] = AddressOf(parameter, args);
        } else {
          std::memcpy(&table.words[word], &parameter.bits, 4 * WordsOf(parameter.dtype));
          word += WordsOf(parameter.dtype);
        }
      }
    }
    cache.Launch(*entry_, groups, std::array{Argument{.bytes = sizeof(table), .contents = &table}});
  }

  std::vector<Member> members_;
  std::map<std::string, std::vector<size_t>> kinds_;  // The members that have each text.
  std::vector<uint32_t> kind_of_;
  size_t addresses_ = 0, words_ = 1;
  std::shared_ptr<KernelCache::Entry> entry_;
};

// Jobs that may run at the same time, in as few launches as the device allows.
class Jobs {
 public:
  Jobs(KernelCache& cache, std::vector<Member> members)
      : cache_(&cache), members_(std::move(members)) {
    const bool shares = cache.capabilities().shares_launches && IsEnabled("join-launches");
    for (const Member& member : members_) {
      if (crews_.empty() || !shares || !crews_.back().TryAdd(member))
        crews_.emplace_back().TryAdd(member);
    }
    for (Crew& crew : crews_) crew.Declare(cache);
  }

  void operator()(const KernelArgs& args) const { (*this)(std::span(&args, 1)); }
  void operator()(std::span<const KernelArgs> calls) const {
    for (const Crew& crew : crews_) crew.Launch(*cache_, calls);
  }

  const std::vector<Member>& members() const { return members_; }

 private:
  KernelCache* cache_;
  std::vector<Member> members_;
  std::vector<Crew> crews_;
};

std::vector<Member> MembersOf(const std::vector<Kernel>& kernels, bool share_arguments) {
  std::vector<Member> members;
  for (size_t call = 0; call < kernels.size(); ++call) {
    for (const Member& member : kernels[call].target<Jobs>()->members())
      members.push_back({member.job, share_arguments ? 0 : call});
  }
  return members;
}

}  // namespace

Kernel AsKernel(KernelCache& cache, Job job) {
  return Jobs(cache, {{std::make_shared<const Job>(std::move(job))}});
}

bool IsJoinable(const Kernel& kernel) { return kernel.target<Jobs>() != nullptr; }

Kernel Together(KernelCache& cache, const std::vector<Kernel>& kernels) {
  return Jobs(cache, MembersOf(kernels, /*share_arguments=*/true));
}

JointKernel JoinJobs(KernelCache& cache, const std::vector<Kernel>& kernels) {
  return Jobs(cache, MembersOf(kernels, /*share_arguments=*/false));
}

Kernel InOwnLaunch(Kernel kernel) {
  return [kernel = std::move(kernel)](const KernelArgs& args) { kernel(args); };
}

Kernel InSequence(std::vector<Kernel> kernels) {
  if (kernels.size() == 1) return kernels[0];
  return [kernels = std::move(kernels)](const KernelArgs& args) {
    for (const Kernel& kernel : kernels) kernel(args);
  };
}

}  // namespace ortt::gpu
