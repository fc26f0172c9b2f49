//! A word of a shell script: its quotes removed, its plain variables filled in, and the commands
//! in its substitutions read.

use anyhow::{Context, Result, ensure};

use super::{Reader, Step, UNKNOWN};

pub fn is_word_end(c: char) -> bool {
    " \t\n;&|<>()".contains(c)
}

pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl Reader<'_> {
    pub(super) fn is_at_word(&self) -> bool {
        self.peek().is_some_and(|c| !is_word_end(c)) || self.is_at_process_substitution()
    }

    fn is_at_process_substitution(&self) -> bool {
        self.rest.starts_with("<(") || self.rest.starts_with(">(")
    }

    pub(super) fn word(&mut self) -> Result<String> {
        let mut word = String::new();
        // zsh has a third kind of process substitution.
        if self.eat("=(") {
            self.substitution(&mut word)?;
        }
        loop {
            if self.is_at_process_substitution() {
                self.rest = &self.rest[2..];
                self.substitution(&mut word)?;
            } else if self.peek() == Some('(') && !word.is_empty() && self.is_at_group(&word) {
                self.eat("(");
                self.skip_until(')')?;
                word.push(UNKNOWN);
            } else if self.peek().is_some_and(|c| !is_word_end(c)) {
                self.unquoted_part(&mut word)?;
            } else {
                return Ok(word);
            }
        }
    }

    /// An array, an extended pattern or a zsh qualifier, and not the `()` of a function.
    fn is_at_group(&self, word: &str) -> bool {
        word.ends_with('=') || !self.rest.starts_with("()")
    }

    /// The end of a here-document, which is not expanded, and whether any of it is quoted.
    pub(super) fn delimiter(&mut self) -> Result<(String, bool)> {
        let mut delimiter = String::new();
        let mut is_quoted = false;
        while let Some(c) = self.peek().filter(|&c| !is_word_end(c)) {
            self.next_char();
            is_quoted |= "'\"\\".contains(c);
            match c {
                '\'' | '"' => delimiter += self.quoted_plainly(c)?,
                '\\' => delimiter.extend(self.next_char()),
                _ => delimiter.push(c),
            }
        }
        Ok((delimiter, is_quoted))
    }

    fn unquoted_part(&mut self, word: &mut String) -> Result<()> {
        if self.eat("'") {
            *word += self.quoted_plainly('\'')?;
        } else if self.eat("$'") {
            self.ansi_c_quoted(word)?;
        } else if self.eat("\"") || self.eat("$\"") {
            while !self.eat("\"") {
                ensure!(!self.rest.is_empty(), "a `\"` is not closed");
                self.quoted_part(word)?;
            }
        } else if self.eat("\\") {
            word.extend(self.next_char().filter(|&c| c != '\n'));
        } else {
            self.quoted_part(word)?;
        }
        Ok(())
    }

    /// One character or expansion, as it is read between double quotes.
    fn quoted_part(&mut self, word: &mut String) -> Result<()> {
        match self.next_char() {
            Some('\\') => match self.next_char() {
                Some('\n') | None => {}
                Some(escaped @ ('$' | '`' | '"' | '\\')) => word.push(escaped),
                Some(other) => word.extend(['\\', other]),
            },
            Some('`') => self.backquoted(word)?,
            Some('$') => self.expansion(word)?,
            other => word.extend(other),
        }
        Ok(())
    }

    fn quoted_plainly(&mut self, quote: char) -> Result<&str> {
        let text = self.take_while(|c| c != quote);
        ensure!(self.next_char().is_some(), "a `{quote}` is not closed");
        Ok(text)
    }

    fn ansi_c_quoted(&mut self, word: &mut String) -> Result<()> {
        loop {
            match self.next_char().context("a `'` is not closed")? {
                '\'' => return Ok(()),
                '\\' => word.extend(self.ansi_c_escape()),
                other => word.push(other),
            }
        }
    }

    fn ansi_c_escape(&mut self) -> Option<char> {
        let (radix, most_digits) = match self.peek()? {
            '0'..='7' => (8, 3),
            _ => match self.next_char()? {
                'x' => (16, 2),
                'u' => (16, 4),
                'U' => (16, 8),
                'n' => return Some('\n'),
                't' => return Some('\t'),
                same @ ('\\' | '\'' | '"') => return Some(same),
                _ => return Some(UNKNOWN),
            },
        };
        let digits = self.rest.chars().take(most_digits);
        let (digits, rest) = self
            .rest
            .split_at(digits.take_while(|c| c.is_digit(radix)).count());
        self.rest = rest;
        char::from_u32(u32::from_str_radix(digits, radix).ok()?)
    }

    /// What follows a `$`.
    fn expansion(&mut self, word: &mut String) -> Result<()> {
        if self.arithmetic()? {
            word.push(UNKNOWN);
            return Ok(());
        }
        if self.eat("(") {
            return self.substitution(word);
        }
        let is_braced = self.eat("{");
        let name = self.take_while(is_in_name);
        if is_braced && !self.eat("}") {
            self.skip_until('}')?;
            word.push(UNKNOWN);
        } else if let Some(value) = self.found.variables.get(name) {
            *word += value;
            self.has_guessed |= self.found.unsure.contains(name);
            self.spend(value.len())?;
        } else if !name.is_empty()
            || ["@", "*", "#", "?", "$", "!", "-"]
                .iter()
                .any(|own| self.eat(own))
        {
            word.push(UNKNOWN);
        } else {
            word.push('$');
        }
        Ok(())
    }

    /// The commands up to a `)`. Here-documents that wait for the outer line's end keep waiting.
    fn substitution(&mut self, word: &mut String) -> Result<()> {
        let outer = std::mem::take(&mut self.here_documents);
        self.subshell()?;
        self.here_documents.splice(..0, outer);
        self.spend(self.here_documents.len())?;
        word.push(UNKNOWN);
        Ok(())
    }

    fn backquoted(&mut self, word: &mut String) -> Result<()> {
        let mut script = String::new();
        loop {
            match self.next_char().context("a backquote is not closed")? {
                '`' => break,
                '\\' if self.rest.starts_with(['`', '\\', '$']) => script.extend(self.next_char()),
                other => script.push(other),
            }
        }
        self.spend(script.len())?;
        self.found.steps.push(Step::EnterSubshell);
        Reader::new(&script, self.found).script()?;
        self.found.steps.push(Step::LeaveSubshell);
        word.push(UNKNOWN);
        Ok(())
    }

    /// Reads past the closer of a group whose text does not matter, but whose substitutions run.
    fn skip_until(&mut self, closer: char) -> Result<()> {
        self.nested(|reader| {
            let mut unused = String::new();
            while reader
                .peek()
                .with_context(|| format!("a `{closer}` is missing"))?
                != closer
            {
                if closer == ')' && (reader.eat(" #") || reader.eat("\n#")) {
                    reader.take_while(|c| c != '\n');
                } else if closer == '}' && reader.eat("'") {
                    // Between double quotes, these quote nothing.
                    let text = reader.quoted_plainly('\'')?.to_owned();
                    reader.substitutions_in(&text)?;
                } else if reader.is_at_process_substitution() {
                    reader.word()?;
                } else if closer == ')' && reader.eat("(") {
                    reader.skip_until(')')?;
                } else {
                    reader.unquoted_part(&mut unused)?;
                }
            }
            reader.next_char();
            Ok(())
        })
    }

    /// Reads `((...))`, if that comes next and is not two subshells.
    pub(super) fn arithmetic(&mut self) -> Result<bool> {
        let Some(inner) = self.rest.strip_prefix("((") else {
            return Ok(false);
        };
        let mut open = 1;
        let closed_at = inner.bytes().position(|byte| {
            open += i32::from(byte == b'(') - i32::from(byte == b')');
            open == 0
        });
        self.spend(closed_at.unwrap_or(inner.len()))?;
        let Some(end) = closed_at.filter(|&end| inner[end..].starts_with("))")) else {
            return Ok(false);
        };
        self.rest = &inner[end + 2..];
        self.substitutions_in(&inner[..end])?;
        Ok(true)
    }

    /// Reads the commands in a text that is expanded as if between double quotes.
    pub(super) fn substitutions_in(&mut self, text: &str) -> Result<()> {
        self.spend(text.len())?;
        Reader::new(text, self.found).nested(|reader| {
            let mut unused = String::new();
            while !reader.rest.is_empty() {
                reader.quoted_part(&mut unused)?;
            }
            Ok(())
        })
    }
}
