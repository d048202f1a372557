// The part of UCX that the plugin calls. Loading UCX has side effects, so it is opened on first use and not linked.
#pragma once

#include <ucp/api/ucp.h>

#include <string>

#include "plugin.hpp"

#define COLLIGO_UCX_FUNCTIONS(X)                 \
  X(status_string, ucs_status_string)            \
  X(get_version, ucp_get_version)                \
  X(config_read, ucp_config_read)                \
  X(config_modify, ucp_config_modify)            \
  X(config_release, ucp_config_release)          \
  X(init_version, ucp_init_version)              \
  X(worker_create, ucp_worker_create)            \
  X(worker_destroy, ucp_worker_destroy)          \
  X(worker_query, ucp_worker_query)              \
  X(release_address, ucp_worker_release_address) \
  X(worker_progress, ucp_worker_progress)        \
  X(worker_get_efd, ucp_worker_get_efd)          \
  X(worker_arm, ucp_worker_arm)                  \
  X(worker_signal, ucp_worker_signal)            \
  X(worker_flush, ucp_worker_flush_nbx)          \
  X(ep_create, ucp_ep_create)                    \
  X(ep_close, ucp_ep_close_nbx)                  \
  X(ep_flush, ucp_ep_flush_nbx)                  \
  X(tag_send, ucp_tag_send_nbx)                  \
  X(tag_recv, ucp_tag_recv_nbx)                  \
  X(tag_probe, ucp_tag_probe_nb)                 \
  X(tag_recv_probed, ucp_tag_msg_recv_nbx)       \
  X(tag_recv_status, ucp_tag_recv_request_test)  \
  X(request_status, ucp_request_check_status)    \
  X(request_cancel, ucp_request_cancel)          \
  X(request_free, ucp_request_free)

namespace colligo::plugin {

struct UcxFunctions {
#define COLLIGO_DECLARE_AS_IN_HEADER(member, symbol) COLLIGO_DECLARE(member, symbol, decltype(::symbol))
  COLLIGO_UCX_FUNCTIONS(COLLIGO_DECLARE_AS_IN_HEADER)
#undef COLLIGO_DECLARE_AS_IN_HEADER

  explicit UcxFunctions(const Library& library){COLLIGO_UCX_FUNCTIONS(COLLIGO_BIND)}

  std::string explain(ucs_status_t status) const {
    return std::string("UCX reports: ") + status_string(status);
  }

  void check(ucs_status_t status, const std::string& action) const {
    if (status != UCS_OK) throw Error("cannot " + action + "; " + explain(status));
  }
};

}  // namespace colligo::plugin
