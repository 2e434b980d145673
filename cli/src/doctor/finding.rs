//! What a check concludes, and how it is shown.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use crossterm::style::Stylize;
use sdpx_core::report::Inert;
use serde::Serialize;

use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Worth knowing, and perhaps meant.
    Note,
    /// RDMA works, but worse than it could.
    Warning,
    /// A fast transport does not work.
    Error,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// A stable name for scripts.
    pub check: &'static str,
    /// A device, port or interface.
    pub subject: String,
    pub message: String,
    pub cure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Findings(pub Vec<Finding>);

/// One check of one subject, about to give its verdict.
pub struct Check<'a> {
    findings: &'a mut Findings,
    name: &'static str,
    subject: String,
}

impl Check<'_> {
    pub fn ok(self, message: impl Display) {
        self.conclude(Severity::Ok, message, None);
    }

    pub fn note(self, message: impl Display, cure: impl Display) {
        self.fault(Severity::Note, message, cure);
    }

    pub fn warning(self, message: impl Display, cure: impl Display) {
        self.fault(Severity::Warning, message, cure);
    }

    pub fn error(self, message: impl Display, cure: impl Display) {
        self.fault(Severity::Error, message, cure);
    }

    pub fn fault(self, severity: Severity, message: impl Display, cure: impl Display) {
        self.conclude(severity, message, Some(cure.to_string()));
    }

    fn conclude(self, severity: Severity, message: impl Display, cure: Option<String>) {
        self.findings.0.push(Finding {
            severity,
            check: self.name,
            subject: self.subject,
            message: message.to_string(),
            cure,
        });
    }
}

impl Findings {
    pub fn check(&mut self, name: &'static str, subject: impl Display) -> Check<'_> {
        let subject = subject.to_string();
        Check {
            findings: self,
            name,
            subject,
        }
    }

    pub fn worst(&self) -> Severity {
        let severities = self.0.iter().map(|finding| finding.severity);
        severities.max().unwrap_or(Severity::Ok)
    }

    /// The statuses that monitoring plug-ins use.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.worst() {
            Severity::Ok | Severity::Note => 0,
            Severity::Warning => 1,
            Severity::Error => 2,
        })
    }

    pub fn print_json(&self) -> io::Result<()> {
        output::print_json(&serde_json::json!({ "status": self.worst(), "findings": self.0 }))
    }

    pub fn print(&self) -> io::Result<()> {
        let terminal = io::stdout().is_terminal();
        let width = match crossterm::terminal::size() {
            Ok((columns @ 40.., _)) if terminal => columns.into(),
            _ => usize::MAX,
        };
        let mut text = String::new();
        for finding in &self.0 {
            let label = match finding.severity {
                Severity::Ok => "ok".green(),
                Severity::Note => "note".cyan(),
                Severity::Warning => "warning".yellow(),
                Severity::Error => "error".red(),
            };
            let mut lines = vec![format!("{}: {}", finding.subject, finding.message)];
            lines.extend(finding.cure.iter().map(|cure| format!("-> {cure}")));
            let indented = paragraphs(&lines, width);
            text += &match terminal {
                true => label.to_string(),
                false => label.content().to_string(),
            };
            text += &indented[label.content().len()..];
        }
        let [errors, warnings] =
            [(Severity::Error, "error"), (Severity::Warning, "warning")].map(|(severity, noun)| {
                let found = self.0.iter().filter(|finding| finding.severity == severity);
                output::count(found.count(), noun)
            });
        output::print(format!("{text}\n{errors}, {warnings}\n"))
    }
}

/// Wraps each line to the right of the label's column.
fn paragraphs(lines: &[String], width: usize) -> String {
    const MARGIN: &str = "         ";
    let options = (textwrap::Options::new(width).break_words(false))
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .initial_indent(MARGIN)
        .subsequent_indent(MARGIN);
    let fill = |line| textwrap::fill(&Inert(line).to_string(), &options) + "\n";
    lines.iter().map(fill).collect()
}
