//! `sdpx top`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use sdpx_core::report::{ByteCounts, Inert, StreamRecord, Transport};

use super::{Selection, Survey, ls};
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// Seconds between updates
    #[arg(short = 'd', long, value_name = "SECONDS", default_value = "1", value_parser = crate::seconds)]
    interval: Duration,
    /// Print this many updates one after another, and stop
    #[arg(short = 'n', long)]
    count: Option<usize>,
    #[command(flatten)]
    selection: Selection,
}

struct Sample {
    taken: Instant,
    survey: Survey,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let sample = || {
        let survey = args.selection.survey()?;
        let taken = Instant::now();
        anyhow::Ok(Sample { taken, survey })
    };
    let mut before = sample()?;
    if args.count.is_none() && io::stdout().is_terminal() && io::stdin().is_terminal() {
        let screen = Screen::enter()?;
        let mut text = frame(&before, &before)?;
        while screen.show(&text, args.interval)? {
            let now = sample()?;
            text = frame(&before, &now)?;
            before = now;
        }
        return Ok(ExitCode::SUCCESS);
    }
    for _ in 0..args.count.unwrap_or(usize::MAX) {
        std::thread::sleep(args.interval);
        let now = sample()?;
        match writeln!(io::stdout(), "{}", frame(&before, &now)?) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
        before = now;
    }
    Ok(ExitCode::SUCCESS)
}

/// The streams of `now`, busiest first, with their rates since `before`.
fn frame(before: &Sample, now: &Sample) -> io::Result<String> {
    let key = |stream: &StreamRecord| (stream.pid, super::kernel::ends(stream.local, stream.peer));
    let earlier: HashMap<_, _> = (before.survey.streams.iter())
        .map(|stream| (key(stream), [stream.sent, stream.received]))
        .collect();
    let seconds = (now.taken - before.taken).as_secs_f64().max(f64::EPSILON);
    let rate = |old: u64, new: u64| (new.saturating_sub(old) as f64 / seconds) as u64;

    let mut all = ByteCounts::default();
    let mut rows = Vec::new();
    for stream in &now.survey.streams {
        let old = earlier.get(&key(stream)).copied().unwrap_or_default();
        let directions = [(old[0], stream.sent), (old[1], stream.received)];
        for (old, new) in directions {
            for transport in Transport::ALL {
                all.add(transport, rate(old.get(transport), new.get(transport)));
            }
        }
        let rates = directions.map(|(old, new)| rate(output::total(&old), output::total(&new)));
        rows.push((rates, stream));
    }
    rows.sort_by_key(|([sent, received], _)| Reverse(sent.saturating_add(*received)));

    let mut text = output::count(rows.len(), "stream");
    for transport in Transport::ALL {
        text += &format!(
            "   {} {}/s",
            transport.name(),
            output::size(all.get(transport))
        );
    }
    for gap in &now.survey.gaps {
        text += &format!("\n{}", Inert(gap));
    }
    let rows = (rows.into_iter()).map(|(rates, stream)| ls::row(stream, rates.map(output::size)));
    let table = output::table(ls::header(["SENT/s", "RECEIVED/s"]), rows)?;
    Ok(format!("{text}\n\n{table}"))
}

/// The terminal, taken over until this is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide)?;
        Ok(screen)
    }

    /// Shows `text` for a while. False if the user has had enough.
    fn show(&self, text: &str, duration: Duration) -> io::Result<bool> {
        let deadline = Instant::now() + duration;
        self.draw(text)?;
        while event::poll(deadline.saturating_duration_since(Instant::now()))? {
            match event::read()? {
                Event::Key(key) => match (key.code, key.modifiers) {
                    (KeyCode::Char('q') | KeyCode::Esc, _)
                    | (KeyCode::Char('c'), KeyModifiers::CONTROL) => return Ok(false),
                    _ => {}
                },
                Event::Resize(..) => self.draw(text)?,
                _ => {}
            }
        }
        Ok(true)
    }

    fn draw(&self, text: &str) -> io::Result<()> {
        let (width, height) = terminal::size()?;
        let last = height.saturating_sub(1);
        let mut screen = Vec::new();
        let lines = text.lines().chain(std::iter::repeat(""));
        for (row, line) in (0..last).zip(lines) {
            let visible: String = line.chars().take(width.into()).collect();
            let start = cursor::MoveTo(0, row);
            queue!(screen, start, Clear(ClearType::CurrentLine), Print(visible))?;
        }
        let start = cursor::MoveTo(0, last);
        queue!(
            screen,
            start,
            Clear(ClearType::CurrentLine),
            Print("q: quit".dim())
        )?;
        output::print(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(taken: Instant, sent: &[u64]) -> Sample {
        let streams = (1..).zip(sent).map(|(pid, &shm)| StreamRecord {
            program: "app".into(),
            pid,
            local: "10.0.0.1:1".parse().unwrap(),
            peer: "10.0.0.1:2".parse().unwrap(),
            transport: Transport::Shm,
            sent: ByteCounts {
                shm,
                tcp: 0,
                rdma: 0,
            },
            received: ByteCounts::default(),
            reason: None,
        });
        let survey = Survey {
            streams: streams.collect(),
            gaps: Vec::new(),
        };
        Sample { taken, survey }
    }

    #[test]
    fn rates_are_per_second_and_the_busiest_comes_first() {
        let start = Instant::now();
        let before = sample(start, &[1_000_000, 0]);
        let now = sample(start + Duration::from_secs(2), &[1_000_200, 4096]);
        let text = frame(&before, &now).unwrap();
        let lines: Vec<_> = text.lines().collect();
        assert_eq!(
            lines[0],
            "2 streams   shm 2.1 KiB/s   rdma 0 B/s   tcp 0 B/s"
        );
        assert!(
            lines[3].contains("2.0 KiB") && lines[4].contains("100 B"),
            "{text}"
        );
    }
}
