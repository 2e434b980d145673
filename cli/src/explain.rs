//! `sdpx explain`.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::ExitCode;

use anyhow::Context;
use sdpx_core::config::{Decider, Policy, ProgramNames, Role, Settings, Upgrade, variables};
use sdpx_core::report::Inert;

use crate::options::Options;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The program's name or path
    #[arg(value_hint = clap::ValueHint::CommandName)]
    program: String,
    /// Where a client connects or a server binds, such as 10.0.0.1:80, [fd00::1]:80 or *:80
    #[arg(value_name = "ADDRESS:PORT")]
    address: String,
    /// Explain only the connecting side
    #[arg(long)]
    client: bool,
    /// Explain only the listening side
    #[arg(long, conflicts_with = "client")]
    server: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let address = resolve(&args.address)?;
    let names = ProgramNames::new(&args.program, &args.program);
    let settings = args.options.settings_for(&names)?;
    for problem in &settings.problems {
        output::notice(problem);
    }
    for (role, doing, left_out) in [
        (Role::Client, "connecting to", args.server),
        (Role::Server, "listening on", args.client),
    ] {
        if !left_out {
            let (policy, decider) = settings.decide(role, address);
            output::print(format!(
                "{} {doing} {address}: {}\n  decided by {}\n",
                Inert(&settings.program),
                outcome(&settings, policy),
                Inert(cause(&settings, decider)),
            ))?;
        }
    }
    Ok(ExitCode::from(u8::from(!settings.problems.is_empty())))
}

fn resolve(text: &str) -> anyhow::Result<SocketAddr> {
    let found = match text.strip_prefix("*:") {
        Some(port) => format!("{}:{port}", Ipv4Addr::UNSPECIFIED).to_socket_addrs(),
        None => text.to_socket_addrs(),
    };
    let complaint = || format!("{text:?} is not an ADDRESS:PORT");
    found
        .with_context(complaint)?
        .next()
        .with_context(complaint)
}

fn outcome(settings: &Settings, policy: Policy) -> String {
    let fast: Vec<_> = settings.transports.iter().map(|t| t.name()).collect();
    let fast = fast.join(" or ");
    match (policy, settings.upgrade) {
        (Policy::Tcp, _) => "tcp only".to_owned(),
        (Policy::Prefer, Upgrade::Auto) => format!("{fast} once busy, else tcp"),
        (Policy::Prefer, Upgrade::Eager) => format!("{fast} from the start, else tcp"),
        (Policy::Require, _) => format!("{fast} from the start, else the stream fails"),
    }
}

fn cause(settings: &Settings, decider: Decider<'_>) -> String {
    let file = settings.rules_file.as_ref().map(|path| path.display());
    match (decider, file) {
        (Decider::Problem, _) => "the bad setting above".to_owned(),
        (Decider::Allowlist(variable), _) => format!("{variable}, which does not list the program"),
        (Decider::Transports, _) if settings.transports.is_empty() => {
            format!("{}, which names only tcp", variables::TRANSPORTS)
        }
        (Decider::Transports, _) => format!("{}, which leaves out tcp", variables::TRANSPORTS),
        (Decider::Always(variable), _) => format!("{variable}, which is set"),
        (Decider::Rule(rule), Some(file)) => format!("{file}:{}: {}", rule.line, rule.text),
        (Decider::Default, Some(file)) => format!("the default: no rule in {file} matches"),
        (Decider::Rule(_) | Decider::Default, None) => "the default: there are no rules".to_owned(),
    }
}
