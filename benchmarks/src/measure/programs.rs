//! Real servers under their usual load generators.

use std::net::TcpStream;
use std::os::unix::fs::chown;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Calibration, Scale, number_in, rdma_part};
use crate::counters::Counters;
use crate::host::{Process, Words, limited, split};
use crate::row::{Row, Sample, Target};
use crate::setup::{Setup, Stack};
use crate::words;

const NOBODY: u32 = 65534;

#[derive(Clone, Copy)]
pub enum Program {
    Redis {
        clients: u32,
    },
    /// nginx closes a connection after this many requests; its default is 1,000.
    Nginx {
        keep_alive_requests: u32,
    },
    Memcached,
    Postgres {
        clients: u32,
    },
}

impl Program {
    /// Requests a second on sdpx and on other stacks.
    pub fn row<'a>(
        self,
        setup: &'a Setup,
        name: &str,
        peers: &[(Stack, Option<Target>)],
    ) -> Row<'a> {
        let sampler = |stack| {
            let mut calibration = Calibration::default();
            move || {
                let trial = Trial {
                    setup,
                    stack,
                    port: setup.port(),
                };
                let sample = match self {
                    Self::Redis { clients } => trial.redis(clients, &mut calibration),
                    Self::Nginx {
                        keep_alive_requests,
                    } => trial.nginx(keep_alive_requests),
                    Self::Memcached => trial.memcached(),
                    Self::Postgres { clients } => trial.postgres(clients),
                }?;
                Ok(Scale::Thousands.show(if setup.across_hosts() {
                    rdma_part(sample)?
                } else {
                    sample
                }))
            }
        };
        let row = Row::new(name, Scale::Thousands.unit(), sampler(Stack::Sdpx));
        peers.iter().fold(row, |row, &(stack, target)| {
            row.against(stack.name(), target, sampler(stack))
        })
    }
}

/// One sample, with a server of its own.
struct Trial<'a> {
    setup: &'a Setup,
    stack: Stack,
    port: u16,
}

impl<'a> Trial<'a> {
    fn serve(&self, user: Words, command: Words, ready: &str) -> Result<Process<'a>> {
        let command = [user, self.setup.on(self.stack, command)].concat();
        let mut server = self
            .setup
            .server
            .start(&limited(self.setup.time_limit() * 3, command))?;
        if !ready.is_empty() {
            server
                .line_where(|line| line.to_lowercase().contains(ready).then_some(()))
                .context("server")?;
        }
        Ok(server)
    }

    /// Runs a load generator. `read` finds the requests made, and their rate, in its output.
    fn load(&self, command: Words, read: impl Fn(&str) -> Result<(f64, f64)>) -> Result<Sample> {
        let setup = self.setup;
        let command = limited(setup.time_limit(), setup.on(self.stack, command));
        let mut client = setup
            .client
            .start(&[setup.own("counted"), command].concat())?;
        let counters: Counters = client.answer().context("client")?;
        let (requests, value) = read(&client.text)?;
        // On TCP each request and each reply is a segment, since none is pipelined.
        let segments = if setup.across_hosts() {
            requests
        } else {
            2.0 * requests
        };
        let share = (1.0 - counters.tcp_data_segments as f64 / segments).max(0.0);
        Ok(Sample {
            share_off_tcp: self.stack.needs_proof().then_some(share),
            rdma_packets: setup.across_hosts().then_some(counters.rdma_packets),
            ..value.into()
        })
    }

    /// For load generators that count in whole seconds.
    fn seconds(&self) -> f64 {
        self.setup.time.as_secs_f64().ceil()
    }

    fn redis(&self, clients: u32, calibration: &mut Calibration) -> Result<Sample> {
        let (address, port) = (self.setup.address, self.port);
        let path = self.setup.file("redis.socket").display().to_string();
        let (listen, connect) = match self.stack {
            Stack::Unix => (
                format!("--port 0 --unixsocket {path}"),
                format!("-s {path}"),
            ),
            _ => (
                format!("--bind {address} --port {port} --protected-mode no"),
                format!("-h {address} -p {port}"),
            ),
        };
        let command = [
            words![
                "redis-server",
                "--save",
                "",
                "--dir",
                self.setup.file("").display()
            ],
            split(&listen),
        ];
        let _server = self.serve(Vec::new(), command.concat(), "ready to accept")?;
        let benchmark = |test: &str, clients: u32, count: u64| {
            let command = split(&format!(
                "redis-benchmark {connect} -t {test} -c {clients} -n {count} --csv"
            ));
            self.load(command, |output| {
                Ok((count as f64, number_in(output, r#""[GS]ET","([0-9.]+)""#)?))
            })
        };
        // Gives the key that is read a value.
        benchmark("set", 1, 200)?;
        // Each client has to stay long after its upgrade, even where requests are slow.
        // sdpx's first link takes a second of an emulated host's, in which TCP serves thousands.
        let start_up = if self.setup.across_hosts() && self.stack == Stack::Sdpx {
            130_000
        } else {
            2000
        };
        let least = start_up + 400 * u64::from(clients);
        calibration.sample(self.setup.time, least, |count| {
            benchmark("get", clients, count)
        })
    }

    fn nginx(&self, keep_alive_requests: u32) -> Result<Sample> {
        let (address, port) = (self.setup.address, self.port);
        let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        let configuration = format!(
            "daemon off; worker_processes 1; pid nginx.pid; error_log stderr notice; events {{}}
             http {{
                 access_log off; {temporary} keepalive_requests {keep_alive_requests};
                 server {{ listen {address}:{port}; root .; }}
             }}"
        );
        std::fs::write(self.setup.file("nginx.conf"), configuration)?;
        std::fs::write(self.setup.file("index.html"), [b'x'; 612])?;
        let command = words![
            "nginx",
            "-e",
            "stderr",
            "-p",
            self.setup.file("").display(),
            "-c",
            "nginx.conf"
        ];
        let _server = self.serve(Vec::new(), command, "start worker process ")?;
        let command = format!(
            "wrk -t 1 -c 50 -d {}s http://{address}:{port}/index.html",
            self.seconds()
        );
        self.load(split(&command), |output| {
            ensure!(
                !output.contains("Non-2xx") && !output.contains("Socket errors"),
                "requests failed: {output}"
            );
            Ok((
                number_in(output, r"(\d+) requests in")?,
                number_in(output, r"Requests/sec: +([0-9.]+)")?,
            ))
        })
    }

    fn memcached(&self) -> Result<Sample> {
        let (address, port) = (self.setup.address, self.port);
        let threads = std::thread::available_parallelism()?
            .get()
            .div_ceil(2)
            .min(4);
        let command = format!("memcached -u nobody -l {address} -p {port} -t {threads}");
        let mut server = self.serve(Vec::new(), split(&command), "")?;
        // memcached says nothing when it is ready.
        let deadline = Instant::now() + self.setup.time_limit();
        while TcpStream::connect((address, port)).is_err() {
            if server.ends_within(Duration::from_millis(5)) {
                return server.line_where(|_| None).context("server");
            }
            ensure!(Instant::now() < deadline, "memcached does not listen");
        }
        // 64-byte keys and values, nine gets to a set. Without a file it writes one in the home folder.
        let mix = self.setup.file("memcaslap.conf");
        std::fs::write(&mix, "key\n64 64 1\nvalue\n64 64 1\ncmd\n0 0.1\n1 0.9\n")?;
        let command = format!(
            "memcaslap -s {address}:{port} -T {threads} -c 48 -w 1k -B -F {} -t {}s",
            mix.display(),
            self.seconds()
        );
        self.load(split(&command), |output| {
            Ok((
                number_in(output, r"Ops: (\d+)")?,
                number_in(output, r"TPS: (\d+)")?,
            ))
        })
    }

    fn postgres(&self, clients: u32) -> Result<Sample> {
        let (setup, port) = (self.setup, self.port);
        let data = setup.file("postgres");
        // PostgreSQL refuses to run as root.
        let is_root = rustix::process::geteuid().is_root();
        let user = if is_root {
            split(&format!(
                "setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups env -C /"
            ))
        } else {
            Vec::new()
        };
        let is_new = !data.exists();
        if is_new {
            std::fs::create_dir(&data)?;
            if is_root {
                chown(&data, Some(NOBODY), Some(NOBODY))?;
            }
            let initdb = split(&format!(
                "initdb -N -A trust -U bench --no-locale {}",
                data.display()
            ));
            setup
                .server
                .run(&[user.clone(), initdb].concat())
                .context("initdb")?;
        }
        let settings = "-c fsync=off -c unix_socket_directories=";
        let command = split(&format!(
            "postgres -D {} -h {} -p {port} {settings}",
            data.display(),
            setup.address
        ));
        let _server = self.serve(user, command, "ready to accept connections")?;
        let pgbench = |arguments: &str| {
            split(&format!(
                "pgbench {arguments} -h {} -p {port} -U bench postgres",
                setup.address
            ))
        };
        if is_new {
            setup
                .client
                .run(&limited(setup.time_limit(), pgbench("-i -q -I dtGvp")))
                .context("pgbench -i")?;
        }
        self.load(
            pgbench(&format!(
                "-S -n -M prepared -c {clients} -T {}",
                self.seconds()
            )),
            |output| {
                Ok((
                    number_in(output, r"actually processed: (\d+)")?,
                    number_in(output, r"tps = ([0-9.]+)")?,
                ))
            },
        )
    }
}
