//! The settings: sdpx's variables, libsdp's variables and libsdp.conf.
//!
//! They are read once, from the library's constructor, so nothing here starts a thread, keeps a
//! descriptor or prints. What is wrong is collected in [`Settings::problems`].

mod libsdp;
mod output;
mod program;
mod rule;
#[cfg(test)]
mod tests;
pub mod variables;

use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use output::{LogDestination, Output};
pub use program::ProgramNames;
pub use rule::Rule;

use crate::report::Transport;
use program::Patterns;
use variables::Variables;

/// When a stream leaves TCP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upgrade {
    /// Once it is busy enough to repay it.
    #[default]
    Auto,
    /// Before its first byte.
    Eager,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

/// What the settings ask of one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Tcp,
    /// A fast transport where one works, TCP otherwise.
    Prefer,
    /// A fast transport, or the stream fails.
    Require,
}

/// A setting that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The variable, or the file and line.
    pub setting: String,
    pub cause: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.setting, self.cause)
    }
}

/// The setting that gives a stream its policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decider<'a> {
    /// A setting is bad, so nothing is accelerated.
    Problem,
    /// This variable does not list the program.
    Allowlist(&'static str),
    /// `SDPX_TRANSPORTS` names only `tcp`, or leaves it out.
    Transports,
    /// This variable of libsdp's asks for a fast transport everywhere.
    Always(&'static str),
    Rule(&'a Rule),
    Default,
}

/// The settings as they apply to one program.
#[derive(Clone, Debug)]
pub struct Settings {
    pub program: String,
    /// Whether the allowlist admits the program.
    pub listed: bool,
    /// The fast transports, best first. Empty when a setting is bad.
    pub transports: Vec<Transport>,
    pub upgrade: Upgrade,
    pub output: Output,
    /// Empty for a program that the allowlist leaves out: it is none of sdpx's business.
    pub problems: Vec<Problem>,
    /// The libsdp.conf that was read.
    pub rules_file: Option<PathBuf>,
    allowlist_variable: &'static str,
    always_variable: Option<&'static str>,
    tcp_allowed: bool,
    /// Only the rules that name this program.
    rules: Vec<Rule>,
}

impl Settings {
    /// The settings of this process.
    pub fn from_environment() -> Self {
        // SAFETY: getauxval only reads the auxiliary vector.
        let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        Self::load(&ProgramNames::current(), privileged, &|name| {
            std::env::var_os(name)
        })
    }

    /// The settings that a program would have in the environment that `lookup` describes.
    /// `privileged` means setuid or the like: whoever set the environment has fewer rights than the
    /// program, so it may name no file.
    pub fn load(
        names: &ProgramNames,
        privileged: bool,
        lookup: &dyn Fn(&str) -> Option<OsString>,
    ) -> Self {
        let mut variables = Variables::new(lookup, privileged);

        let (allowlist_variable, allowlist) = variables.allowlist();
        let listed = match allowlist.as_deref().map(Patterns::parse) {
            None => true,
            Some(Ok(patterns)) => patterns.admit(names),
            Some(Err(cause)) => {
                variables.complain(allowlist_variable, cause);
                true
            }
        };

        // An unlisted program needs these too, for its AF_INET_SDP sockets.
        let mut transports = variables
            .parse(variables::TRANSPORTS, variables::parse_transports)
            .unwrap_or_else(|| vec![Transport::Shm, Transport::Rdma, Transport::Tcp]);
        let tcp_allowed = transports.contains(&Transport::Tcp);
        transports.retain(|&transport| transport != Transport::Tcp);
        let upgrade = variables.parse(variables::UPGRADE, variables::parse_upgrade);

        let always_variable = variables.always();
        let mut file = libsdp::File::default();
        if listed && always_variable.is_none() {
            file = libsdp::File::read(variables.path(variables::LIBSDP_CONFIG_FILE), names);
        }
        let output = Output::load(&mut variables, file.log);

        let mut problems = variables.into_problems();
        problems.append(&mut file.problems);
        if !problems.is_empty() {
            transports.clear();
        }
        if !listed {
            problems.clear();
        }
        Self {
            program: names.shown().to_owned(),
            listed,
            transports,
            upgrade: match tcp_allowed {
                true => upgrade.unwrap_or_default(),
                false => Upgrade::Eager,
            },
            output,
            problems,
            rules_file: file.path,
            allowlist_variable,
            always_variable,
            tcp_allowed,
            rules: file.rules,
        }
    }

    /// The policy for a server bound to `address`, or a client that connects to it.
    pub fn policy(&self, role: Role, address: SocketAddr) -> Policy {
        self.decide(role, address).0
    }

    /// [`Self::policy`], with the setting that it comes from.
    pub fn decide(&self, role: Role, address: SocketAddr) -> (Policy, Decider<'_>) {
        if !self.listed {
            return (Policy::Tcp, Decider::Allowlist(self.allowlist_variable));
        }
        if !self.problems.is_empty() {
            return (Policy::Tcp, Decider::Problem);
        }
        if self.transports.is_empty() {
            return (Policy::Tcp, Decider::Transports);
        }
        if let Some(variable) = self.always_variable {
            return (Policy::Require, Decider::Always(variable));
        }
        match self.rules.iter().find(|rule| rule.covers(role, address)) {
            Some(rule) if self.tcp_allowed || rule.policy != Policy::Prefer => {
                (rule.policy, Decider::Rule(rule))
            }
            _ if self.tcp_allowed => (Policy::Prefer, Decider::Default),
            _ => (Policy::Require, Decider::Transports),
        }
    }
}

/// The value that a keyword stands for, in any letter case.
fn keyword<T: Copy>(word: &str, kind: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let known = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(word));
    known.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        let names = names.join(", ");
        match word {
            "" => format!("the {kind} is missing (expected one of: {names})"),
            _ => format!("unknown {kind} {} (expected one of: {names})", quoted(word)),
        }
    })
}

/// A user's text, fit to go in a one-line message.
fn quoted(text: &str) -> String {
    const LONGEST: usize = 80;
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
