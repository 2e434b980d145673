//! Other people's text, made safe for a terminal or a log line.

use std::fmt::{self, Display, Write};

/// Shows its value with control and direction-changing characters as escapes.
pub struct Inert<T>(pub T);

impl<T: Display> Display for Inert<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaper(f), "{}", self.0)
    }
}

struct Escaper<W>(W);

impl<W: Write> Write for Escaper<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|c| match is_active(c) {
            true => write!(self.0, "{}", c.escape_default()),
            false => self.0.write_char(c),
        })
    }
}

fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::Inert;

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        let shown = Inert("a\x1b[2J\n\u{9b}\u{202e}é \"b\"").to_string();
        assert_eq!(shown, r#"a\u{1b}[2J\n\u{9b}\u{202e}é "b""#);
    }
}
