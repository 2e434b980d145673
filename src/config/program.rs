//! A program's names, and the globs that pick programs.

use std::ffi::{CStr, CString, c_char};

use super::quoted;

unsafe extern "C" {
    /// glibc's copy of `argv[0]`, set before any other library's constructor runs.
    static program_invocation_name: *const c_char;
}

/// What users may call a program, without directories.
///
/// The two differ for a script, whose `argv[0]` is its interpreter, and for a program that is given
/// a title in place of a name. Both are taken at start-up, before a program can retitle itself.
#[derive(Clone, Debug)]
pub struct ProgramNames {
    invoked: String,
    file: String,
}

impl ProgramNames {
    /// From `argv[0]` and the path that was given to `execve`.
    pub fn new(argv0: &str, path: &str) -> Self {
        let base = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
        // A login shell is "-bash"; a title is "sshd: /usr/sbin/sshd -D".
        let invoked = argv0.split(": ").next().unwrap_or(argv0);
        Self {
            invoked: base(invoked.trim_start_matches('-')),
            file: base(path),
        }
    }

    pub(super) fn current() -> Self {
        // SAFETY: nothing writes the variable during start-up, and getauxval only reads.
        let pointers = unsafe {
            [
                program_invocation_name,
                libc::getauxval(libc::AT_EXECFN) as *const c_char,
            ]
        };
        let [argv0, path] = pointers.map(|pointer| match pointer.is_null() {
            true => "".into(),
            // SAFETY: both point to C strings that last as long as the process.
            false => unsafe { CStr::from_ptr(pointer) }.to_string_lossy(),
        });
        Self::new(&argv0, &path)
    }

    /// The name for logs and reports.
    pub(super) fn shown(&self) -> &str {
        match self.invoked.as_str() {
            "" => &self.file,
            invoked => invoked,
        }
    }
}

/// Globs on a program's name, split at `;` or `,`.
pub(super) struct Patterns(Vec<CString>);

impl Patterns {
    pub fn parse(list: &str) -> Result<Self, String> {
        list.split([';', ','])
            .map(|glob| glob.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\''))
            .filter(|glob| !glob.is_empty())
            .map(|glob| {
                comparable(glob)
                    .filter(|_| !glob.contains('/'))
                    .ok_or_else(|| {
                        let glob = quoted(glob);
                        format!("{glob} is not a program's name (leave out the directory)")
                    })
            })
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub fn admit(&self, names: &ProgramNames) -> bool {
        let names = [&names.invoked, &names.file].into_iter();
        names.filter_map(|name| comparable(name)).any(|name| {
            self.0.iter().any(|glob| {
                // SAFETY: both are C strings.
                unsafe { libc::fnmatch(glob.as_ptr(), name.as_ptr(), 0) == 0 }
            })
        })
    }
}

/// Lists come from Windows too, where letter case and `.exe` mean nothing.
fn comparable(name: &str) -> Option<CString> {
    let name = name.to_ascii_lowercase();
    CString::new(name.strip_suffix(".exe").unwrap_or(&name)).ok()
}
