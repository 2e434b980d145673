//! The options that stand for the library's variables.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use clap::ValueHint;
use sdpx_core::config::{ProgramNames, Settings, variables};

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Settings")]
pub struct Options {
    /// Accelerate only these programs: globs, split at ',' or ';' [SDPX_APPS]
    #[arg(long, value_name = "GLOBS")]
    apps: Option<String>,
    /// Best first; without tcp, a stream that cannot upgrade fails [SDPX_TRANSPORTS, default
    /// shm,rdma,tcp]
    #[arg(long, value_name = "LIST", value_parser = checked(variables::parse_transports))]
    transports: Option<String>,
    /// When a stream leaves TCP: once it is busy, or before its first byte [SDPX_UPGRADE, default
    /// auto]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "eager"], ignore_case = true)]
    upgrade: Option<String>,
    /// Rules in libsdp.conf's syntax [LIBSDP_CONFIG_FILE, default /etc/libsdp.conf]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// off, error, warn, info, debug or trace [SDPX_LOG, default warn]
    #[arg(long, value_name = "LEVEL", value_parser = checked(variables::parse_level))]
    log: Option<String>,
    /// A file, syslog or stderr [SDPX_LOG_FILE, default stderr]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    log_file: Option<PathBuf>,
    /// Append one JSON line for each finished stream [SDPX_REPORT]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    report: Option<PathBuf>,
}

/// Accepts what the library's parser accepts, and keeps the text.
fn checked<T>(
    parse: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| parse(text).map(|_| text.to_owned())
}

impl Options {
    /// The variables to set. Paths, inherited ones too, become absolute, since a program may start
    /// others in another folder.
    pub fn variables(&self) -> io::Result<Vec<(&'static str, OsString)>> {
        let texts = [
            (variables::APPS, &self.apps),
            (variables::TRANSPORTS, &self.transports),
            (variables::UPGRADE, &self.upgrade),
            (variables::LOG, &self.log),
        ];
        let paths = [
            (variables::LIBSDP_CONFIG_FILE, &self.config),
            (variables::LOG_FILE, &self.log_file),
            (variables::REPORT, &self.report),
        ];
        let mut all: Vec<_> = (texts.into_iter())
            .filter_map(|(name, text)| Some((name, text.as_ref()?.into())))
            .collect();
        for (name, path) in paths {
            let inherited = || std::env::var_os(name).map(PathBuf::from);
            match path.clone().or_else(inherited) {
                Some(path) if names_a_file(name, &path) => {
                    all.push((name, std::path::absolute(path)?.into()));
                }
                Some(word) => all.push((name, word.into())),
                None => {}
            }
        }
        Ok(all)
    }

    /// What a program would read, given these options and this command's environment.
    pub fn settings_for(&self, names: &ProgramNames) -> io::Result<Settings> {
        let given = self.variables()?;
        Ok(Settings::load(names, false, &|name| {
            let option = given.iter().find(|(variable, _)| *variable == name);
            option.map_or_else(|| std::env::var_os(name), |(_, value)| Some(value.clone()))
        }))
    }
}

fn names_a_file(variable: &str, path: &Path) -> bool {
    match path.to_str() {
        Some("") => false,
        Some("stderr" | "syslog" | "stdout" | "-") => variable != variables::LOG_FILE,
        _ => true,
    }
}
