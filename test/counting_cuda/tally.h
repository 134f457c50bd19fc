// What the counting card has been asked to do. It runs no kernel. All streams are taken as one
// queue, whose work is finished only once the host has waited for it.
#pragma once

#include <cstddef>
#include <string_view>

namespace ortt::counting {

void Launch(std::string_view name);
void AddArithmetic(double operations, bool is_half);

// Each of these is a launch. Only the first megabyte is written, so that flags and indices hold
// true values and large tensors take no memory. False if the device's range is not allocated.
enum class Direction { kToDevice, kToHost, kOnDevice };
bool Copy(void* to, const void* from, size_t bytes, Direction direction);
bool Fill(void* to, std::string_view pattern, size_t repeats);

// Host memory that a copy can fill without making the host wait.
void* AllocatePinned(size_t bytes);
void FreePinned(void* block);

// A wait is counted unless an earlier one has already covered its work.
void WaitForAll();
void Record(void* event);
void WaitFor(void* event);
bool IsFinished(void* event);

}  // namespace ortt::counting
