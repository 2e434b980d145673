//! Why a stream is on TCP. `docs/troubleshooting.md` gives the cure for each.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Reason {
    #[error("not busy enough to repay an upgrade")]
    NotBusy,
    #[error("the settings keep this stream on TCP")]
    Settings,
    #[error("no sdpx peer answered")]
    NoPeer,
    #[error("the peer speaks another version of the sdpx protocol")]
    VersionMismatch,
    #[error("the peer could not prove that it holds the connection")]
    Unproven,
    #[error("the peer could not set up RDMA; its own report says why")]
    PeerDeclined,
    #[error("the RDMA libraries are not installed")]
    NoRdmaLibraries,
    #[error("no RDMA device serves the connection's address")]
    NoRdmaDevice,
    #[error("no permission to use the RDMA device")]
    RdmaDenied,
    #[error("iWARP devices are not supported")]
    Iwarp,
    #[error("the peer's host does not answer over RDMA")]
    Unreachable,
    #[error("the RDMA link failed")]
    LinkFailed,
    #[error("the locked-memory limit is too low")]
    Memlock,
    #[error("out of descriptors, memory or queue pairs")]
    Resources,
    #[error("the program reads or writes past libc")]
    IoPastLibc,
    #[error("the program was not seen to wait through libc")]
    WaitsPastLibc,
    #[error("several processes use the stream")]
    SharedByProcesses,
    #[error("the stream was handed to another program")]
    HandedOver,
    #[error("the stream is used through stdio")]
    Stdio,
    #[error("the program made a call that only kernel TCP serves: {0}")]
    KernelOnlyCall(&'static str),
    #[error("the program changed its credentials, namespaces or sandbox")]
    Sandbox,
    #[error("the peer stopped reading")]
    ReaderStalled,
    #[error("the peer returned the stream to TCP")]
    PeerReturned,
    #[error("the peer died before it had sent everything")]
    PeerDied,
    #[error("the peer is on another host, and RDMA is not among the transports")]
    OtherHost,
    #[error("/proc is not mounted")]
    NoProcfs,
    #[error("the process that had the stream off TCP died or stopped")]
    HolderDied,
    #[error("the stream could not be brought back to TCP in time")]
    ReturnFailed,
    #[error("the program asked for TCP")]
    Requested,
    #[error("the peer broke the sdpx protocol")]
    ProtocolViolation,
    #[error("an internal error in sdpx")]
    Internal,
}
