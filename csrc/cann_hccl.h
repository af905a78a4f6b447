/* Our own declarations of the HCCL calls that this crate makes (libhccl.so). `NAME_fn` is the type of the symbol NAME.
 *
 * Everything travels as int8, so counts and offsets are bytes.
 */
#ifndef SFA_CANN_HCCL_H
#define SFA_CANN_HCCL_H

#include "cann_runtime.h"

#define SFA_HCCL_ROOT_INFO_BYTES 4108

typedef void *HcclComm;
typedef enum HcclResult { HCCL_SUCCESS = 0, HCCL_E_RESERVED_FOR_RANGE = 0xFFFF } HcclResult;
typedef enum HcclDataType { HCCL_DATA_TYPE_INT8 = 0 } HcclDataType;

typedef struct HcclRootInfo {
    char internal[SFA_HCCL_ROOT_INFO_BYTES];
} HcclRootInfo;

typedef enum HcclSendRecvType { HCCL_SEND = 0, HCCL_RECV = 1 } HcclSendRecvType;

typedef struct HcclSendRecvItem {
    HcclSendRecvType sendRecvType;
    void *buf;
    uint64_t count;
    HcclDataType dataType;
    uint32_t remoteRank;
} HcclSendRecvItem;

typedef HcclResult HcclGetRootInfo_fn(HcclRootInfo *rootInfo);
typedef HcclResult HcclCommInitRootInfo_fn(uint32_t nRanks, const HcclRootInfo *rootInfo, uint32_t rank,
                                           HcclComm *comm);
typedef HcclResult HcclCommDestroy_fn(HcclComm comm);

typedef HcclResult HcclAllGather_fn(void *sendBuf, void *recvBuf, uint64_t sendCount, HcclDataType dataType,
                                    HcclComm comm, aclrtStream stream);
typedef HcclResult HcclAlltoAll_fn(const void *sendBuf, uint64_t sendCount, HcclDataType sendType, const void *recvBuf,
                                   uint64_t recvCount, HcclDataType recvType, HcclComm comm, aclrtStream stream);
/* Counts and offsets are host arrays of one uint64_t for each rank. */
typedef HcclResult HcclAlltoAllV_fn(const void *sendBuf, const void *sendCounts, const void *sdispls,
                                    HcclDataType sendType, const void *recvBuf, const void *recvCounts,
                                    const void *rdispls, HcclDataType recvType, HcclComm comm, aclrtStream stream);
/* Each send needs a receive of the same count in its peer's call. A rank may be its own peer. */
typedef HcclResult HcclBatchSendRecv_fn(HcclSendRecvItem *sendRecvInfo, uint32_t itemNum, HcclComm comm,
                                        aclrtStream stream);

#endif
