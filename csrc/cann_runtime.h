/* Our own declarations of the AscendCL runtime calls that this crate makes (libascendcl.so).
 *
 * Every function is loaded at run time, so each is declared as a type: `NAME_fn` is the type of the symbol NAME.
 * Enumerations list only the values in use. The `vendor` suite compares all of it with the vendor's headers.
 */
#ifndef SFA_CANN_RUNTIME_H
#define SFA_CANN_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

typedef int aclError;
typedef void *aclrtContext;
typedef void *aclrtStream;
typedef void *aclrtEvent;
typedef void *aclmdlRI;

#define SFA_ACL_ERROR_REPEAT_INITIALIZE 100002
#define SFA_ACL_ERROR_RT_CONTEXT_NULL 107002
#define SFA_ACL_ERROR_RT_MEMORY_ALLOCATION 207001
#define SFA_ACL_ERROR_RT_STREAM_SYNC_TIMEOUT 507046
#define SFA_ACL_EVENT_SYNC 1                    /* another stream can wait for it */
#define SFA_ACL_EVENT_CAPTURE_STREAM_PROGRESS 2 /* the host can query it */

typedef enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 } aclrtMemMallocPolicy;

typedef enum aclrtMemcpyKind {
    ACL_MEMCPY_HOST_TO_DEVICE = 1,
    ACL_MEMCPY_DEVICE_TO_HOST = 2,
    ACL_MEMCPY_DEVICE_TO_DEVICE = 3
} aclrtMemcpyKind;

typedef enum aclrtDevAttr { ACL_DEV_ATTR_VECTOR_CORE_NUM = 201 } aclrtDevAttr;

typedef enum aclrtEventRecordedStatus {
    ACL_EVENT_RECORDED_STATUS_NOT_READY = 0,
    ACL_EVENT_RECORDED_STATUS_COMPLETE = 1
} aclrtEventRecordedStatus;

typedef enum aclmdlRICaptureMode { ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL = 1 } aclmdlRICaptureMode;

typedef enum aclmdlRICaptureStatus {
    ACL_MODEL_RI_CAPTURE_STATUS_NONE = 0,
    ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE = 1,
    ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED = 2
} aclmdlRICaptureStatus;

/* The process. aclFinalize belongs to whoever called aclInit first. */
typedef aclError aclInit_fn(const char *configPath);
typedef aclError aclFinalize_fn(void);
typedef const char *aclGetRecentErrMsg_fn(void);
typedef const char *aclrtGetSocName_fn(void);

/* Devices and contexts. A context of our own holds its device, so no device is ever set or reset. */
typedef aclError aclrtGetDeviceCount_fn(uint32_t *count);
typedef aclError aclrtGetDevice_fn(int32_t *deviceId);
typedef aclError aclrtGetDeviceInfo_fn(uint32_t deviceId, aclrtDevAttr attr, int64_t *value);
typedef aclError aclrtCreateContext_fn(aclrtContext *context, int32_t deviceId);
typedef aclError aclrtDestroyContext_fn(aclrtContext context);
typedef aclError aclrtGetCurrentContext_fn(aclrtContext *context);
typedef aclError aclrtSetCurrentContext_fn(aclrtContext context);

/* Streams and events. Time-outs are in milliseconds. */
typedef aclError aclrtCreateStream_fn(aclrtStream *stream);
typedef aclError aclrtDestroyStream_fn(aclrtStream stream);
typedef aclError aclrtDestroyStreamForce_fn(aclrtStream stream); /* drops queued work */
typedef aclError aclrtSynchronizeStreamWithTimeout_fn(aclrtStream stream, int32_t timeout);
typedef aclError aclrtCreateEventExWithFlag_fn(aclrtEvent *event, uint32_t flag); /* may be recorded again */
typedef aclError aclrtDestroyEvent_fn(aclrtEvent event);
typedef aclError aclrtRecordEvent_fn(aclrtEvent event, aclrtStream stream);
typedef aclError aclrtStreamWaitEvent_fn(aclrtStream stream, aclrtEvent event);
typedef aclError aclrtQueryEventStatus_fn(aclrtEvent event, aclrtEventRecordedStatus *status);

/* Memory. */
typedef aclError aclrtMalloc_fn(void **devPtr, size_t size, aclrtMemMallocPolicy policy);
typedef aclError aclrtFree_fn(void *devPtr);
typedef aclError aclrtMallocHost_fn(void **hostPtr, size_t size);
typedef aclError aclrtFreeHost_fn(void *hostPtr);
typedef aclError aclrtMemcpyAsync_fn(void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind,
                                     aclrtStream stream);
typedef aclError aclrtMemsetAsync_fn(void *devPtr, size_t maxCount, int32_t value, size_t count, aclrtStream stream);

/* Graphs. */
typedef aclError aclmdlRICaptureBegin_fn(aclrtStream stream, aclmdlRICaptureMode mode);
typedef aclError aclmdlRICaptureGetInfo_fn(aclrtStream stream, aclmdlRICaptureStatus *status, aclmdlRI *modelRI);
typedef aclError aclmdlRICaptureEnd_fn(aclrtStream stream, aclmdlRI *modelRI);
typedef aclError aclmdlRIExecuteAsync_fn(aclmdlRI modelRI, aclrtStream stream);
typedef aclError aclmdlRIDestroy_fn(aclmdlRI modelRI);

#endif
