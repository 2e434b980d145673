/* Constants for programs that know about sdpx. There is nothing to link: they take effect when
 * libsdpx_preload.so is preloaded, and without it the calls fail.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef SDPX_H
#define SDPX_H

/* socket(AF_INET_SDP, SOCK_STREAM, 0) makes a TCP socket whose streams must use a fast transport,
 * whatever the allowlist says. It takes the addresses of AF_INET; AF_INET6_SDP, those of AF_INET6.
 */
#ifndef AF_INET_SDP
#define AF_INET_SDP 27
#endif
#ifndef AF_INET6_SDP
#define AF_INET6_SDP 28
#endif

/* The level of the socket options below. Each holds an int. */
#define SOL_SDPX 0x5344

/* getsockopt: the enum sdpx_transport that carries what this end sends.
 * setsockopt: SDPX_TCP returns the stream to TCP now. Any other value starts an upgrade without
 * waiting for it; the other end must ask too, or be busy.
 */
#define SDPX_TRANSPORT 1

/* getsockopt: the enum sdpx_transport that carries what this end receives. */
#define SDPX_RECEIVE_TRANSPORT 2

enum sdpx_transport { SDPX_TCP = 0, SDPX_SHM = 1, SDPX_RDMA = 2 };

#endif
