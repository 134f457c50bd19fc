// The namespace of everything public. Its version is part of each symbol's name.
#pragma once

// The library has inner types of the same names, so it does not merge the two namespaces.
#ifdef ORTT_INTERNAL
#define ORTT_NAMESPACE ortt::v1
#else
#define ORTT_NAMESPACE ortt::inline v1
#endif

#define ORTT_EXPORT __attribute__((visibility("default")))

namespace ORTT_NAMESPACE {

// How the library reaches the insides of its own public classes.
struct Access;

}  // namespace ORTT_NAMESPACE
