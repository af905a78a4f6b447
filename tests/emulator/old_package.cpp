#include <stdlib.h>

// An older package, whose attention has the same name and 17 parameters. Any call with 23 would go astray.
extern "C" void aclnnSparseFlashAttentionGetWorkspaceSize() { abort(); }
extern "C" void aclnnSparseFlashAttention() { abort(); }
