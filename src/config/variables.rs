//! The environment variables: their names, and how their values are read.

use std::ffi::OsString;
use std::path::PathBuf;

use log::LevelFilter;

use super::{Problem, Upgrade, keyword};
use crate::report::Transport;

pub const APPS: &str = "SDPX_APPS";
pub const SDP_APPLICATIONS: &str = "SdpApplications";
pub const TRANSPORTS: &str = "SDPX_TRANSPORTS";
pub const UPGRADE: &str = "SDPX_UPGRADE";
pub const LOG: &str = "SDPX_LOG";
pub const LOG_FILE: &str = "SDPX_LOG_FILE";
pub const REPORT: &str = "SDPX_REPORT";
/// Set by `sdpx run --summary`: a second report, in a file that the command owns.
pub const SUMMARY: &str = "SDPX_SUMMARY";
pub const LIBSDP_CONFIG_FILE: &str = "LIBSDP_CONFIG_FILE";
const ALWAYS: [&str; 2] = ["SIMPLE_LIBSDP", "ALWAYS_USE_SDP"];

/// An environment being read, and what was found wrong in it.
pub(super) struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    privileged: bool,
    problems: Vec<Problem>,
}

impl<'a> Variables<'a> {
    pub fn new(lookup: &'a dyn Fn(&str) -> Option<OsString>, privileged: bool) -> Self {
        Self {
            lookup,
            privileged,
            problems: Vec::new(),
        }
    }

    pub fn text(&self, name: &str) -> Option<String> {
        (self.lookup)(name).map(|value| value.to_string_lossy().trim().to_owned())
    }

    /// The variable that holds the allowlist, and its value. Here, empty differs from unset.
    pub fn allowlist(&self) -> (&'static str, Option<String>) {
        match self.text(APPS) {
            None => (SDP_APPLICATIONS, self.text(SDP_APPLICATIONS)),
            list => (APPS, list),
        }
    }

    /// The variable, if any, that asks for a fast transport everywhere.
    pub fn always(&self) -> Option<&'static str> {
        ALWAYS.into_iter().find(|name| {
            self.text(name)
                .is_some_and(|value| !matches!(value.as_str(), "" | "0"))
        })
    }

    /// `None` if the variable is unset, empty or bad.
    pub fn parse<T>(&mut self, name: &str, parse: fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.text(name).filter(|value| !value.is_empty())?;
        parse(&value)
            .map_err(|cause| self.complain(name, cause))
            .ok()
    }

    /// `None` if the variable is unset, empty or not to be trusted with naming a file.
    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let value = (self.lookup)(name)?;
        (!self.privileged && !value.is_empty()).then(|| value.into())
    }

    pub fn complain(&mut self, name: &str, cause: String) {
        self.problems.push(Problem {
            setting: name.to_owned(),
            cause,
        });
    }

    pub fn into_problems(self) -> Vec<Problem> {
        self.problems
    }
}

pub fn parse_transports(list: &str) -> Result<Vec<Transport>, String> {
    let choices = Transport::ALL.map(|transport| (transport.name(), transport));
    let mut transports = Vec::new();
    let words = list.split(|c: char| c == ',' || c == ';' || c.is_whitespace());
    for word in words.filter(|word| !word.is_empty()) {
        let transport = keyword(word, "transport", &choices)?;
        if !transports.contains(&transport) {
            transports.push(transport);
        }
    }
    if transports.is_empty() {
        keyword("", "transport", &choices)?;
    }
    Ok(transports)
}

pub fn parse_upgrade(word: &str) -> Result<Upgrade, String> {
    let choices = [("auto", Upgrade::Auto), ("eager", Upgrade::Eager)];
    keyword(word, "mode", &choices)
}

pub fn parse_level(word: &str) -> Result<LevelFilter, String> {
    let levels = [
        ("off", LevelFilter::Off),
        ("error", LevelFilter::Error),
        ("warn", LevelFilter::Warn),
        ("warning", LevelFilter::Warn),
        ("info", LevelFilter::Info),
        ("debug", LevelFilter::Debug),
        ("trace", LevelFilter::Trace),
    ];
    keyword(word, "level", &levels)
}
