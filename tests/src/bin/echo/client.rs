//! The orders:
//!
//! - `open N`: connects N more streams.
//! - `ping N`: makes N round trips on every stream.
//! - `upgrade`: pings each stream until both of its directions are on RDMA.
//! - `flow`: starts to push bytes through the first stream, in the background.
//! - `stop`: ends the flow, and answers with its bytes and its longest stall in milliseconds.
//! - `progress`: answers with the bytes that have come back so far.
//! - `count`: answers with the number of directions on TCP, on shared memory and on RDMA.
//! - `keepalive N`, `user-timeout N`: sets that option on every stream, to give up after N seconds.
//! - `listen`: waits for a byte on the first stream.
//! - `close`: closes every stream.
//!
//! An order that fails is answered with `error` and the kind. A wrong byte ends the program.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::net::sockopt;

const SOL_SDPX: i32 = 0x5344;
const RDMA: usize = 2;
/// A prime, so that no loss or repeat of a power of two goes unseen.
const PERIOD: usize = 1_000_003;
const PIECE: usize = 64 << 10;
const PING: usize = 64;
/// How many streams `upgrade` keeps busy at a time.
const GROUP: usize = 100;

static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; PERIOD];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes.extend_from_within(..PIECE);
    bytes
});

fn pattern(offset: u64, len: usize) -> &'static [u8] {
    &PATTERN[(offset % PERIOD as u64) as usize..][..len]
}

struct Stream {
    socket: TcpStream,
    /// Where in the pattern the next byte to come back lies.
    offset: AtomicU64,
}

impl Stream {
    fn expect(&self, buffer: &mut [u8]) -> io::Result<()> {
        (&self.socket).read_exact(buffer)?;
        let offset = self.offset.fetch_add(buffer.len() as u64, SeqCst);
        if buffer != pattern(offset, buffer.len()) {
            eprintln!("wrong bytes after offset {offset}");
            std::process::exit(1);
        }
        Ok(())
    }

    /// Of the sending direction, then of the receiving one.
    fn transports(&self) -> [usize; 2] {
        [1, 2].map(|option| {
            let (mut value, mut len) = (0i32, 4);
            let (fd, place) = (self.socket.as_raw_fd(), (&raw mut value).cast());
            // SAFETY: the value and its length outlast the call. Without sdpx the value stays 0.
            unsafe { libc::getsockopt(fd, SOL_SDPX, option, place, &mut len) };
            value as usize
        })
    }
}

fn ping(streams: &[Arc<Stream>]) -> io::Result<()> {
    for stream in streams {
        (&stream.socket).write_all(pattern(stream.offset.load(SeqCst), PING))?;
    }
    streams
        .iter()
        .try_for_each(|stream| stream.expect(&mut [0; PING]))
}

fn give_up_after(socket: &TcpStream, by_keepalive: bool, time: Duration) -> rustix::io::Result<()> {
    if !by_keepalive {
        return sockopt::set_tcp_user_timeout(socket, time.as_millis() as u32);
    }
    sockopt::set_tcp_keepidle(socket, time / 2)?;
    sockopt::set_tcp_keepintvl(socket, time / 2)?;
    sockopt::set_tcp_keepcnt(socket, 1)?;
    sockopt::set_socket_keepalive(socket, true)
}

struct Flow {
    is_stopped: Arc<AtomicBool>,
    start: u64,
    writer: JoinHandle<io::Result<()>>,
    reader: JoinHandle<io::Result<Duration>>,
}

impl Flow {
    fn start(stream: &Arc<Stream>) -> Self {
        let (start, is_stopped) = (stream.offset.load(SeqCst), Arc::<AtomicBool>::default());
        let (announce, pieces) = mpsc::channel();
        let (writing, reading, stop) = (stream.clone(), stream.clone(), is_stopped.clone());
        let writer = thread::spawn(move || {
            for offset in (start..).step_by(PIECE).take_while(|_| !stop.load(SeqCst)) {
                _ = announce.send(());
                (&writing.socket).write_all(pattern(offset, PIECE))?;
            }
            Ok(())
        });
        let reader = thread::spawn(move || {
            let (mut buffer, mut longest_stall) = (vec![0; PIECE], Duration::ZERO);
            for () in pieces {
                let before = Instant::now();
                reading.expect(&mut buffer)?;
                longest_stall = longest_stall.max(before.elapsed());
            }
            Ok(longest_stall)
        });
        Self {
            is_stopped,
            start,
            writer,
            reader,
        }
    }

    fn stop(self, stream: &Stream) -> io::Result<String> {
        self.is_stopped.store(true, SeqCst);
        let (written, read) = (self.writer.join().unwrap(), self.reader.join().unwrap());
        // Only one of the two hears the cause; the other then sees an end of file or a broken pipe.
        let stall = match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
            written => read.and_then(|stall| written.map(|()| stall)),
        }?;
        Ok(format!(
            "{} {}",
            stream.offset.load(SeqCst) - self.start,
            stall.as_millis()
        ))
    }
}

struct Client {
    address: SocketAddr,
    streams: Vec<Arc<Stream>>,
    flow: Option<Flow>,
}

impl Client {
    fn carry_out(&mut self, order: &str, count: usize) -> io::Result<String> {
        match order {
            "open" => {
                for _ in 0..count {
                    let socket = TcpStream::connect(self.address)?;
                    socket.set_nodelay(true)?;
                    // Streams differ, so that bytes delivered to the wrong one are wrong.
                    let offset = AtomicU64::new(97 * self.streams.len() as u64);
                    self.streams.push(Arc::new(Stream { socket, offset }));
                }
            }
            "ping" => {
                let quiet = &self.streams[usize::from(self.flow.is_some())..];
                (0..count).try_for_each(|_| ping(quiet))?;
            }
            "upgrade" => {
                for group in self.streams.chunks(GROUP) {
                    let mut group = group.to_vec();
                    while !group.is_empty() {
                        ping(&group)?;
                        group.retain(|stream| stream.transports() != [RDMA; 2]);
                    }
                }
            }
            "flow" => self.flow = Some(Flow::start(&self.streams[0])),
            "stop" => return self.flow.take().expect("a flow").stop(&self.streams[0]),
            "progress" => return Ok(self.streams[0].offset.load(SeqCst).to_string()),
            "count" => {
                let mut counts = [0; 3];
                let directions = self.streams.iter().flat_map(|stream| stream.transports());
                directions.for_each(|transport| counts[transport] += 1);
                return Ok(counts.map(|count| count.to_string()).join(" "));
            }
            "keepalive" | "user-timeout" => {
                let time = Duration::from_secs(count as u64);
                for stream in &self.streams {
                    give_up_after(&stream.socket, order == "keepalive", time)?;
                }
            }
            "listen" => self.streams[0].expect(&mut [0])?,
            "close" => self.streams.clear(),
            _ => return Err(io::ErrorKind::InvalidInput.into()),
        }
        Ok(String::new())
    }
}

pub fn obey(address: SocketAddr) -> Result<(), Box<dyn std::error::Error>> {
    let mut client = Client {
        address,
        streams: Vec::new(),
        flow: None,
    };
    for line in io::stdin().lines() {
        let line = line?;
        let (order, count) = line.split_once(' ').unwrap_or((&line, "1"));
        match client.carry_out(order, count.parse()?) {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("error {:?}", error.kind()),
        }
    }
    Ok(())
}
