/* Our own declarations of the aclnn operators that this crate calls, and of their descriptors.
 *
 * `NAME_fn` is the type of the symbol NAME. An operator X has two phases: XGetWorkspaceSize, declared here, checks
 * the arguments and makes an executor; X itself, an aclnnLaunch_fn, queues the work and frees the executor.
 *
 * Tensors are described as torch_npu describes them: `data` is 32-byte aligned, `offset` counts the elements from
 * there to the first one, and a view that is offset or strided has one storage axis that spans it. Attention and
 * indexer operators get dense views. docs/npu.md says what each utility operator does with others.
 */
#ifndef SFA_CANN_OPERATORS_H
#define SFA_CANN_OPERATORS_H

#include <stdbool.h>

#include "cann_runtime.h"

typedef int32_t aclnnStatus;
typedef struct aclTensor aclTensor;
typedef struct aclScalar aclScalar;
typedef struct aclIntArray aclIntArray;
typedef struct aclTensorList aclTensorList;
typedef struct aclOpExecutor aclOpExecutor;

typedef enum aclDataType {
    ACL_FLOAT = 0,
    ACL_FLOAT16 = 1,
    ACL_INT8 = 2,
    ACL_INT32 = 3,
    ACL_INT64 = 9,
    ACL_BOOL = 12,
    ACL_BF16 = 27
} aclDataType;

typedef enum aclFormat { ACL_FORMAT_ND = 2 } aclFormat;

/* Descriptors (libnnopbase.so). Destroying a list destroys its tensors. Scalars are f32, int32 or int64. */
typedef aclTensor *aclCreateTensor_fn(const int64_t *viewDims, uint64_t viewDimsNum, aclDataType dataType,
                                      const int64_t *stride, int64_t offset, aclFormat format,
                                      const int64_t *storageDims, uint64_t storageDimsNum, void *tensorData);
typedef aclScalar *aclCreateScalar_fn(void *value, aclDataType dataType);
typedef aclTensorList *aclCreateTensorList_fn(const aclTensor *const *value, uint64_t size);
typedef aclnnStatus aclDestroyTensor_fn(const aclTensor *tensor);
typedef aclnnStatus aclDestroyScalar_fn(const aclScalar *scalar);
typedef aclnnStatus aclDestroyTensorList_fn(const aclTensorList *array);
typedef aclnnStatus aclDestroyAclOpExecutor_fn(aclOpExecutor *executor); /* for one that was never launched */

typedef aclnnStatus aclnnLaunch_fn(void *workspace, uint64_t workspaceSize, aclOpExecutor *executor,
                                   aclrtStream stream);

#define SFA_IN const aclTensor *
#define SFA_PLAN uint64_t *workspaceSize, aclOpExecutor **executor

/* ---- Attention and indexers: an operator package's (libcust_opapi.so) or CANN's own (libopapi.so) ---- */

/* Also aclnnSparseFlashAttentionVllm, in vllm-ascend 0.35. */
typedef aclnnStatus aclnnSparseFlashAttentionGetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN value, SFA_IN sparseIndices, SFA_IN blockTable, SFA_IN seqLensQ, SFA_IN seqLensKv,
    SFA_IN queryRope, SFA_IN keyRope, double scale, int64_t sparseBlockSize, char *layoutQ, char *layoutKv,
    int64_t sparseMode, int64_t preTokens, int64_t nextTokens, int64_t attentionMode, bool returnLse, SFA_IN out,
    SFA_IN softmaxMax, SFA_IN softmaxSum, SFA_PLAN);

/* vllm-ascend 0.23's. Also aclnnKvQuantSparseFlashAttentionVllm, in 0.35. */
typedef aclnnStatus aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN value, SFA_IN sparseIndices, SFA_IN keyScale, SFA_IN valueScale,
    SFA_IN blockTable, SFA_IN seqLensQ, SFA_IN seqLensKv, double scale, int64_t keyQuantMode, int64_t valueQuantMode,
    int64_t sparseBlockSize, char *layoutQ, char *layoutKv, int64_t sparseMode, int64_t preTokens, int64_t nextTokens,
    int64_t attentionMode, int64_t scaleRepoMode, int64_t tileSize, int64_t ropeHeadDim, bool returnLse, SFA_IN out,
    SFA_IN softmaxMax, SFA_IN softmaxSum, SFA_PLAN);

/* CANN's operator of the same name, which has no softmax outputs. */
typedef aclnnStatus aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_builtin_fn(
    SFA_IN query, SFA_IN key, SFA_IN value, SFA_IN sparseIndices, SFA_IN keyScale, SFA_IN valueScale,
    SFA_IN blockTable, SFA_IN seqLensQ, SFA_IN seqLensKv, double scale, int64_t keyQuantMode, int64_t valueQuantMode,
    int64_t sparseBlockSize, char *layoutQ, char *layoutKv, int64_t sparseMode, int64_t preTokens, int64_t nextTokens,
    int64_t attentionMode, int64_t scaleRepoMode, int64_t tileSize, int64_t ropeHeadDim, SFA_IN out, SFA_PLAN);

/* CANN's and vllm-ascend 0.23's. */
typedef aclnnStatus aclnnLightningIndexerGetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN weights, SFA_IN seqLensQ, SFA_IN seqLensK, SFA_IN blockTable, char *layoutQ,
    char *layoutK, int64_t sparseCount, int64_t sparseMode, int64_t preTokens, int64_t nextTokens, bool returnValues,
    SFA_IN indicesOut, SFA_IN valuesOut, SFA_PLAN);

/* vllm-ascend 0.23's. */
typedef aclnnStatus aclnnLightningIndexerQuantGetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN weights, SFA_IN queryScale, SFA_IN keyScale, SFA_IN seqLensQ, SFA_IN seqLensK,
    SFA_IN blockTable, int64_t queryQuantMode, int64_t keyQuantMode, char *layoutQ, char *layoutK, int64_t sparseCount,
    int64_t sparseMode, SFA_IN indicesOut, SFA_PLAN);

/* CANN's. */
typedef aclnnStatus aclnnQuantLightningIndexerGetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN weights, SFA_IN queryScale, SFA_IN keyScale, SFA_IN seqLensQ, SFA_IN seqLensK,
    SFA_IN blockTable, int64_t queryQuantMode, int64_t keyQuantMode, char *layoutQ, char *layoutK, int64_t sparseCount,
    int64_t sparseMode, int64_t preTokens, int64_t nextTokens, SFA_IN indicesOut, SFA_PLAN);

/* vllm-ascend 0.35's, and the operator that writes its `metadata`. */
typedef aclnnStatus aclnnVllmAscendQuantLightningIndexerV2GetWorkspaceSize_fn(
    SFA_IN query, SFA_IN key, SFA_IN weights, SFA_IN queryScale, SFA_IN keyScale, SFA_IN cuSeqLensQ, SFA_IN cuSeqLensK,
    SFA_IN usedQ, SFA_IN usedK, SFA_IN cmpResidualK, SFA_IN blockTable, SFA_IN indexOffset, SFA_IN metadata,
    SFA_IN candidateIndex, SFA_IN candidateLength, SFA_IN globalSeqLensK, int64_t topk, int64_t quantMode,
    int64_t maxSeqLenQ, char *layoutQ, char *layoutK, int64_t maskMode, int64_t cmpRatio, int64_t returnValue,
    int64_t candidateMode, int64_t candidateTopk, int64_t candidateBlockSize, int64_t keyStride0,
    int64_t keyScaleStride0, bool enableDcp, int64_t cpWorld, int64_t cpRank, int64_t cpInterleave, SFA_IN indicesOut,
    SFA_IN valuesOut, SFA_IN candidateIndexOut, SFA_IN candidateLengthOut, SFA_PLAN);
typedef aclnnStatus aclnnVllmAscendQuantLightningIndexerV2MetadataGetWorkspaceSize_fn(
    SFA_IN cuSeqLensQ, SFA_IN cuSeqLensK, SFA_IN usedQ, SFA_IN usedK, SFA_IN cmpResidualK, SFA_IN candidateLength,
    SFA_IN globalSeqLensK, int64_t headsQ, int64_t headsK, int64_t headDim, int64_t topk, int64_t quantMode,
    int64_t batch, int64_t maxSeqLenQ, int64_t maxSeqLenK, char *layoutQ, char *layoutK, int64_t maskMode,
    int64_t cmpRatio, int64_t enableDcp, int64_t cpWorld, int64_t cpRank, int64_t cpInterleave, SFA_IN metadataOut,
    SFA_PLAN);

/* ---- CANN's utility operators (libopapi.so), with PyTorch's meaning unless noted ---- */

/* Data movement. InplaceCopy converts the type and broadcasts. ScatterPaKvCache skips negative slots. */
typedef aclnnStatus aclnnInplaceCopyGetWorkspaceSize_fn(aclTensor *selfRef, SFA_IN src, SFA_PLAN);
typedef aclnnStatus aclnnInplaceFillScalarGetWorkspaceSize_fn(aclTensor *selfRef, const aclScalar *value, SFA_PLAN);
typedef aclnnStatus aclnnIndexSelectGetWorkspaceSize_fn(SFA_IN self, int64_t dim, SFA_IN index, aclTensor *out,
                                                        SFA_PLAN);
typedef aclnnStatus aclnnScatterNdUpdateGetWorkspaceSize_fn(aclTensor *varRef, SFA_IN indices, SFA_IN updates,
                                                            SFA_PLAN);
typedef aclnnStatus aclnnScatterPaKvCacheGetWorkspaceSize_fn(
    SFA_IN key, aclTensor *keyCacheRef, SFA_IN slotMapping, SFA_IN value, aclTensor *valueCacheRef,
    SFA_IN compressLens, SFA_IN compressSeqOffset, SFA_IN seqLens, char *cacheMode, char *scatterMode,
    const aclIntArray *strides, const aclIntArray *offsets, SFA_PLAN);

/* Along the last axis of 16-bit x: f32 scale = max|x| / 127 and int8 y = round(x / scale). */
typedef aclnnStatus aclnnDynamicQuantGetWorkspaceSize_fn(SFA_IN x, SFA_IN smoothScales, SFA_IN yOut, SFA_IN scaleOut,
                                                         SFA_PLAN);

/* What stands in for our own kernels. Masks are bool, and Sort's indices int64. */
typedef aclnnStatus aclnnAddGetWorkspaceSize_fn(SFA_IN self, SFA_IN other, const aclScalar *alpha, aclTensor *out,
                                                SFA_PLAN);
typedef aclnnStatus aclnnMulGetWorkspaceSize_fn(SFA_IN self, SFA_IN other, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnMulsGetWorkspaceSize_fn(SFA_IN self, const aclScalar *other, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnFloorDividesGetWorkspaceSize_fn(SFA_IN self, const aclScalar *other, aclTensor *out,
                                                         SFA_PLAN);
typedef aclnnStatus aclnnLeScalarGetWorkspaceSize_fn(SFA_IN self, const aclScalar *other, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnNeScalarGetWorkspaceSize_fn(SFA_IN self, const aclScalar *other, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnInplaceMaskedFillScalarGetWorkspaceSize_fn(aclTensor *selfRef, SFA_IN mask,
                                                                    const aclScalar *value, SFA_PLAN);
typedef aclnnStatus aclnnLogGetWorkspaceSize_fn(SFA_IN self, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnSoftmaxGetWorkspaceSize_fn(SFA_IN self, int64_t dim, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnNanToNumGetWorkspaceSize_fn(SFA_IN self, float nan, float posinf, float neginf,
                                                     aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnSortGetWorkspaceSize_fn(SFA_IN self, bool stable, int64_t dim, bool descending,
                                                 aclTensor *valuesOut, aclTensor *indicesOut, SFA_PLAN);
typedef aclnnStatus aclnnGatherGetWorkspaceSize_fn(SFA_IN self, int64_t dim, SFA_IN index, aclTensor *out, SFA_PLAN);
typedef aclnnStatus aclnnAttentionUpdateGetWorkspaceSize_fn(const aclTensorList *lse, const aclTensorList *localOut,
                                                            int64_t updateType, aclTensor *out, aclTensor *lseOut,
                                                            SFA_PLAN);

#undef SFA_IN
#undef SFA_PLAN

#endif
