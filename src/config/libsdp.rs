//! libsdp.conf: one `use` or `log` statement a line.

use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use log::LevelFilter;

use super::output::{LogDestination, LogStatement};
use super::{Problem, ProgramNames, Rule, keyword, quoted};

const DEFAULT_PATH: &str = "/etc/libsdp.conf";
const LARGEST_FILE: u64 = 1 << 20;
/// A file with more bad lines than this is some other kind of file.
const MOST_PROBLEMS: usize = 5;

/// What the file says about one program.
#[derive(Default)]
pub(super) struct File {
    pub path: Option<PathBuf>,
    pub rules: Vec<Rule>,
    pub log: LogStatement,
    pub problems: Vec<Problem>,
}

impl File {
    /// Reads the file that the environment names, which must exist, or else the default one.
    pub fn read(named: Option<PathBuf>, names: &ProgramNames) -> Self {
        let path = named.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
        let mut file = Self::default();
        match read_text(path) {
            Ok(text) => file.parse(path, &text, names),
            Err(error) if named.is_none() && error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => file.problems.push(Problem {
                setting: match named {
                    Some(_) => format!("LIBSDP_CONFIG_FILE={}", path.display()),
                    None => DEFAULT_PATH.to_owned(),
                },
                cause: error.to_string(),
            }),
        }
        file
    }

    fn parse(&mut self, path: &Path, text: &str, names: &ProgramNames) {
        self.path = Some(path.to_owned());
        // A lone CR ends a line too: otherwise the first comment would swallow every rule.
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            if let Err(cause) = self.parse_line(number, line, names) {
                let setting = format!("{}:{number}", path.display());
                self.problems.push(Problem { setting, cause });
                if self.problems.len() == MOST_PROBLEMS {
                    break;
                }
            }
        }
    }

    fn parse_line(
        &mut self,
        number: usize,
        line: &str,
        names: &ProgramNames,
    ) -> Result<(), String> {
        let statement = line.split('#').next().unwrap_or(line);
        let words: Vec<&str> = statement
            .split(|c: char| c.is_whitespace() || c == '\u{feff}')
            .filter(|word| !word.is_empty())
            .collect();
        let Some((first, rest)) = words.split_first() else {
            return Ok(());
        };
        let statements = [("use", Statement::Use), ("log", Statement::Log)];
        match keyword(first, "statement", &statements)? {
            Statement::Log => parse_log(rest, &mut self.log)?,
            Statement::Use => {
                let (rule, programs) = Rule::parse(number, rest)?;
                if programs.admit(names) {
                    self.rules.push(rule);
                }
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Statement {
    Use,
    Log,
}

fn read_text(path: &Path) -> io::Result<String> {
    let file = std::fs::File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    // Every process reads the file, and a pipe would give its rules to the first one only.
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_char_device() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::with_capacity(8192);
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("larger than the limit of 1 MiB"));
    }
    if bytes.contains(&0) {
        return Err(io::Error::other("holds NUL bytes (save it as UTF-8 text)"));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn parse_log(words: &[&str], log: &mut LogStatement) -> Result<(), String> {
    #[derive(Clone, Copy)]
    enum Opt {
        Destination,
        MinLevel,
    }
    #[derive(Clone, Copy)]
    enum Kind {
        Stderr,
        Syslog,
        File,
    }
    let options = [
        ("destination", Opt::Destination),
        ("min-level", Opt::MinLevel),
    ];
    let kinds = [
        ("stderr", Kind::Stderr),
        ("syslog", Kind::Syslog),
        ("file", Kind::File),
    ];
    let mut words = words.iter().copied();
    while let Some(option) = words.next() {
        let value = words.next().unwrap_or_default();
        match keyword(option, "log option", &options)? {
            Opt::MinLevel => log.level = Some(parse_min_level(value)?),
            Opt::Destination => {
                log.destination = Some(match keyword(value, "log destination", &kinds)? {
                    Kind::Stderr => LogDestination::Stderr,
                    Kind::Syslog => LogDestination::Syslog,
                    Kind::File => log_file(words.next().ok_or("the log file's name is missing")?),
                });
            }
        }
    }
    Ok(())
}

fn parse_min_level(word: &str) -> Result<LevelFilter, String> {
    match word.parse() {
        Ok(9) => Ok(LevelFilter::Error),
        Ok(8) => Ok(LevelFilter::Warn),
        Ok(7) => Ok(LevelFilter::Info),
        Ok(1..=6_u8) => Ok(LevelFilter::Debug),
        _ => Err(format!("min-level {} is not from 1 to 9", quoted(word))),
    }
}

/// libsdp's stock file says `destination file libsdp.log`, and it does not mean the working folder.
fn log_file(name: &str) -> LogDestination {
    let user = rustix::process::geteuid();
    if name.starts_with('/') {
        LogDestination::File(name.into())
    } else if user.is_root() {
        LogDestination::File(Path::new("/var/log").join(name))
    } else {
        LogDestination::OwnFile(format!("/tmp/{name}.{}", user.as_raw()).into())
    }
}
