// Assertions for the C++ programs that test the C interface.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "ascend_sfa.h"

#define EXPECT(condition)                                                                                  \
    do {                                                                                                   \
        if (!(condition)) {                                                                                \
            std::fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, sfa_last_error()); \
            std::_Exit(1);                                                                                 \
        }                                                                                                  \
    } while (0)
#define OK(call) EXPECT((call) == SFA_STATUS_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && std::strstr(sfa_last_error(), words))
#define REFUSED(call, words) FAILS(call, SFA_STATUS_INVALID, words)

template <class T> T sized()
{
    T value{};
    value.struct_size = sizeof value;
    return value;
}
