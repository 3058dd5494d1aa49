// Comes before libtorch's headers in a file that uses at::RecordFunction. Without NDEBUG that class
// has other members than in the released library, whose objects it would then misread.
#pragma once

#ifndef NDEBUG
#define NDEBUG
#endif
