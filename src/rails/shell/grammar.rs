//! Bash's lists, pipelines, compound commands and redirections.

use anyhow::{Result, bail, ensure};

use super::words::{is_in_name, is_word_end};
use super::{Command, HereDocument, Reader, Step};

/// Reserved words that end a list.
const CLOSERS: [&str; 8] = ["}", "do", "done", "elif", "else", "esac", "fi", "then"];
/// Longest first.
const REDIRECTIONS: [&str; 12] = [
    "&>>", "<<<", "<<-", "&>", "<<", "<&", "<>", ">>", ">&", ">|", "<", ">",
];
const TESTS: [&str; 6] = ["[", "[[", "test", "command", "which", "type"];

/// What a command's redirections come to, beyond its files.
#[derive(Default)]
struct Redirected {
    hides_errors: bool,
    hides_output: bool,
}

impl Reader<'_> {
    pub(super) fn script(&mut self) -> Result<()> {
        self.list()?;
        match self.rest.split_whitespace().next() {
            None => Ok(()),
            Some(word) => bail!("it has a stray `{word:.20}`"),
        }
    }

    /// The commands up to a `)`, which the caller has opened.
    pub(super) fn subshell(&mut self) -> Result<()> {
        self.found.steps.push(Step::EnterSubshell);
        let earlier = self.found.assigned.len();
        self.list()?;
        ensure!(self.eat(")"), "a `(` is not closed");
        for (_, name, before) in self.found.assigned.split_off(earlier).into_iter().rev() {
            match before {
                Some(value) => self.found.variables.insert(name, value),
                None => self.found.variables.remove(&name),
            };
        }
        self.found.steps.push(Step::LeaveSubshell);
        Ok(())
    }

    fn list(&mut self) -> Result<()> {
        self.nested(|reader| {
            loop {
                reader.skip_lines()?;
                if reader.is_at_list_end() {
                    return Ok(());
                }
                reader.and_or()?;
                reader.skip_blanks();
                if !reader.is_at_list_end() {
                    let separators = ["&!", "&|", "&", ";"];
                    let is_separated = separators.iter().any(|separator| reader.eat(separator));
                    ensure!(
                        is_separated || reader.peek() == Some('\n'),
                        "two commands have nothing between them"
                    );
                }
            }
        })
    }

    fn is_at_list_end(&self) -> bool {
        self.rest.is_empty()
            || [")", ";;", ";&"]
                .iter()
                .any(|end| self.rest.starts_with(end))
            || CLOSERS.iter().any(|closer| self.is_at_keyword(closer))
    }

    fn and_or(&mut self) -> Result<()> {
        let first = self.found.steps.len();
        let mut guarded_from = None;
        loop {
            self.pipeline()?;
            self.skip_blanks();
            if self.eat("||") {
                guarded_from = Some(first);
            } else if !self.eat("&&") {
                break;
            } else if guarded_from.is_none() && self.last_was_a_test() {
                guarded_from = Some(self.found.steps.len());
            }
            self.skip_lines()?;
        }
        if let Some(first) = guarded_from {
            self.guard(first);
        }
        Ok(())
    }

    fn last_words(&self) -> &[String] {
        match self.found.steps.last() {
            Some(Step::Run(last)) => &last.words,
            _ => &[],
        }
    }

    fn last_was_a_test(&self) -> bool {
        let program = self.last_words().first();
        program.is_some_and(|program| TESTS.contains(&program.as_str()))
    }

    /// Marks the commands from this step on as guarded.
    fn guard(&mut self, first: usize) {
        let assigned = self.found.assigned.iter().rev();
        let guarded = assigned.take_while(|(step, ..)| *step >= first);
        self.found
            .unsure
            .extend(guarded.map(|(_, name, _)| name.clone()));
        for step in &mut self.found.steps[first..] {
            if let Step::Run(command) = step {
                command.is_guarded = true;
            }
        }
    }

    fn pipeline(&mut self) -> Result<()> {
        while self.eat_keyword("!") || self.eat_keyword("time") || self.eat_keyword("coproc") {
            self.eat_keyword("-p");
        }
        let mut stages = Vec::new();
        let mut feeder = None;
        loop {
            self.command()?;
            self.skip_blanks();
            feeder = self.pipe_from(feeder);
            let goes_on = !self.rest.starts_with("||") && (self.eat("|&") || self.eat("|"));
            if goes_on || !stages.is_empty() {
                let stage = self.last_words().join(" ");
                self.spend(stage.len())?;
                stages.push(stage);
            }
            if !goes_on {
                break;
            }
            self.skip_lines()?;
        }
        if !stages.is_empty() {
            self.found.steps.push(Step::Pipeline(stages.join(" | ")));
        }
        Ok(())
    }

    /// Gives the last command the text that the step before it in a pipeline prints, where that is
    /// known, as in `cat <<END | sh`. Gives that command's own step.
    fn pipe_from(&mut self, feeder: Option<usize>) -> Option<usize> {
        let own = self.found.steps.len().checked_sub(1)?;
        let Some(Step::Run(feeding)) = feeder.map(|step| &self.found.steps[step]) else {
            return Some(own);
        };
        let printed = match feeding.words.split_first() {
            Some((echo, words)) if echo == "echo" => Some(words.join(" ")),
            Some((cat, [])) if cat == "cat" => {
                if let Some(document) = self
                    .here_documents
                    .last_mut()
                    .filter(|last| last.step == feeder)
                {
                    document.step = Some(own);
                }
                None
            }
            _ => None,
        };
        if let Step::Run(command) = &mut self.found.steps[own] {
            command.input = command.input.take().or(printed);
        }
        Some(own)
    }

    fn command(&mut self) -> Result<()> {
        self.skip_blanks();
        let first = self.found.steps.len();
        let is_compound = self.compound()?;
        let before = self.rest.len();
        let redirected = self.simple_command(is_compound)?;
        ensure!(
            is_compound || self.rest.len() < before,
            "a command is missing"
        );
        if redirected.hides_errors {
            self.guard(first);
        }
        Ok(())
    }

    /// Reads a compound command, if one comes next.
    fn compound(&mut self) -> Result<bool> {
        let first = self.found.steps.len();
        if self.arithmetic()? {
            return Ok(true);
        }
        if self.eat("(") {
            self.subshell()?;
        } else if self.eat_keyword("{") {
            self.list_until("}")?;
        } else if self.eat_keyword("if") {
            self.conditional()?;
            self.guard(first);
        } else if self.eat_keyword("case") {
            self.case()?;
            self.guard(first);
        } else if self.eat_keyword("while") || self.eat_keyword("until") {
            self.list_until("do")?;
            self.guard(first);
            self.list_until("done")?;
        } else if self.eat_keyword("for") || self.eat_keyword("select") {
            self.for_loop()?;
        } else if self.eat_keyword("[[") {
            self.test()?;
        } else if self.eat_keyword("function") {
            self.skip_blanks();
            self.take_while(|c| !is_word_end(c));
            self.skip_blanks();
            self.eat("()");
            self.function_body()?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn list_until(&mut self, closer: &str) -> Result<()> {
        self.list()?;
        self.expect(closer)
    }

    fn expect(&mut self, keyword: &str) -> Result<()> {
        self.skip_lines()?;
        ensure!(self.eat_keyword(keyword), "a `{keyword}` is missing");
        Ok(())
    }

    fn conditional(&mut self) -> Result<()> {
        loop {
            self.list_until("then")?;
            self.list()?;
            if !self.eat_keyword("elif") {
                break;
            }
        }
        if self.eat_keyword("else") {
            self.list()?;
        }
        self.expect("fi")
    }

    fn case(&mut self) -> Result<()> {
        self.skip_blanks();
        self.word()?;
        self.expect("in")?;
        loop {
            self.skip_lines()?;
            if self.eat_keyword("esac") {
                return Ok(());
            }
            self.eat("(");
            loop {
                self.skip_blanks();
                self.word()?;
                self.skip_blanks();
                if !self.eat("|") {
                    break;
                }
            }
            ensure!(self.eat(")"), "a pattern has no `)`");
            self.list()?;
            if ![";;&", ";;", ";&"].iter().any(|end| self.eat(end)) {
                return self.expect("esac");
            }
        }
    }

    fn for_loop(&mut self) -> Result<()> {
        self.skip_blanks();
        if !self.arithmetic()? {
            let variable = self.word()?;
            self.found.variables.remove(&variable);
            self.skip_lines()?;
            if self.eat_keyword("in") {
                self.skip_blanks();
                while self.is_at_word() {
                    self.word()?;
                    self.skip_blanks();
                }
            }
        }
        self.skip_blanks();
        self.eat(";");
        self.skip_lines()?;
        if self.eat_keyword("{") {
            return self.list_until("}");
        }
        self.expect("do")?;
        self.list_until("done")
    }

    /// `[[ ... ]]`, in which operators are words.
    fn test(&mut self) -> Result<()> {
        loop {
            self.skip_lines()?;
            if self.eat_keyword("]]") {
                break;
            }
            if self.is_at_word() {
                self.word()?;
            } else {
                ensure!(self.next_char().is_some(), "a `]]` is missing");
            }
        }
        self.found.steps.push(Step::Run(Command {
            words: vec!["[[".into()],
            ..Command::default()
        }));
        Ok(())
    }

    /// Its commands count as run, but a change of folder in it does not last.
    fn function_body(&mut self) -> Result<()> {
        self.skip_lines()?;
        self.found.steps.push(Step::EnterSubshell);
        ensure!(self.nested(Self::compound)?, "a function has no body");
        self.found.steps.push(Step::LeaveSubshell);
        Ok(())
    }

    /// After a compound command, only redirections may follow.
    fn simple_command(&mut self, only_redirections: bool) -> Result<Redirected> {
        let mut command = Command::default();
        let mut redirected = Redirected::default();
        let mut assignments = Vec::new();
        let earlier_documents = self.here_documents.len();
        loop {
            self.skip_blanks();
            if self.redirection(&mut command, &mut redirected)? {
                continue;
            }
            if command.words.len() == 1 && self.eat("()") {
                command.words.clear();
                self.function_body()?;
                return self.simple_command(true);
            }
            if only_redirections || !self.is_at_word() {
                break;
            }
            if command.words.is_empty() && self.is_at_assignment() {
                assignments.push(self.word()?);
            } else {
                command.words.push(self.word()?);
            }
        }
        self.assign(&command.words, &assignments);
        let step = self.found.steps.len();
        let own_documents = self.here_documents.iter_mut().skip(earlier_documents);
        own_documents.for_each(|document| document.step = document.step.or(Some(step)));
        command.is_guarded = std::mem::take(&mut self.has_guessed);
        if command != Command::default()
            || !assignments.is_empty()
            || self.here_documents.len() > earlier_documents
        {
            self.found.steps.push(Step::Run(command));
        }
        Ok(redirected)
    }

    fn is_at_assignment(&self) -> bool {
        let after_name = self.rest.trim_start_matches(is_in_name);
        after_name.len() < self.rest.len()
            && (after_name.starts_with('=') || after_name.starts_with("+="))
    }

    /// Notes the variables that outlast a command.
    fn assign(&mut self, words: &[String], assignments: &[String]) {
        let lasting = match words.split_first() {
            None => assignments,
            Some((first, rest))
                if ["export", "local", "declare", "readonly", "typeset"]
                    .contains(&first.as_str()) =>
            {
                rest
            }
            Some(_) => &[],
        };
        for (name, value) in lasting.iter().filter_map(|word| word.split_once('=')) {
            let before = match name.strip_suffix('+') {
                Some(appended_to) => self.found.variables.remove(appended_to),
                None => self.found.variables.insert(name.into(), value.into()),
            };
            let name = name.trim_end_matches('+').into();
            self.found
                .assigned
                .push((self.found.steps.len(), name, before));
        }
    }

    /// Reads a redirection, if one comes next.
    fn redirection(&mut self, command: &mut Command, redirected: &mut Redirected) -> Result<bool> {
        let named = self
            .rest
            .strip_prefix('{')
            .and_then(|name| name.trim_start_matches(is_in_name).strip_prefix('}'));
        let after_number =
            named.unwrap_or_else(|| self.rest.trim_start_matches(|c: char| c.is_ascii_digit()));
        let descriptor = &self.rest[..self.rest.len() - after_number.len()];
        let mut operators = REDIRECTIONS.into_iter();
        let Some(operator) = operators.find(|operator| after_number.starts_with(operator)) else {
            return Ok(false);
        };
        let after = &after_number[operator.len()..];
        let is_process_substitution = operator.len() == 1 && after.starts_with('(');
        if is_process_substitution || (operator.starts_with('&') && !descriptor.is_empty()) {
            return Ok(false);
        }
        self.rest = after;
        self.skip_blanks();
        ensure!(self.is_at_word(), "a `{operator}` has no target");
        if let "<<" | "<<-" = operator {
            let (delimiter, is_quoted) = self.delimiter()?;
            self.here_documents.push(HereDocument {
                delimiter,
                strips_tabs: operator == "<<-",
                is_expanded: !is_quoted,
                step: None,
            });
            return Ok(true);
        }
        let target = self.word()?;
        let is_descriptor = target.chars().all(|c| c.is_ascii_digit() || c == '-');
        if target == "/dev/null" {
            redirected.hides_errors |= descriptor == "2" || operator.contains('&');
            redirected.hides_output |= descriptor != "2" && operator.contains('>');
        }
        match operator {
            "<<<" => command.input = Some(target),
            ">&" | "<&" if is_descriptor => {
                redirected.hides_errors |= descriptor == "2" && redirected.hides_output;
            }
            "<" | "<&" => command.reads.push(target),
            _ => command.writes.push(target),
        }
        Ok(true)
    }

    fn is_at_keyword(&self, keyword: &str) -> bool {
        let after = self.rest.strip_prefix(keyword);
        after.is_some_and(|after| after.chars().next().is_none_or(is_word_end))
    }

    fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.is_at_keyword(keyword) && self.eat(keyword)
    }

    /// Up to the next word, operator or end of line.
    fn skip_blanks(&mut self) {
        while self.eat(" ") || self.eat("\t") || self.eat("\\\n") {}
        if self.peek() == Some('#') {
            self.take_while(|c| c != '\n');
        }
    }

    fn skip_lines(&mut self) -> Result<()> {
        loop {
            self.skip_blanks();
            if !self.eat("\n") {
                return Ok(());
            }
            for document in std::mem::take(&mut self.here_documents) {
                self.here_document(document)?;
            }
        }
    }

    fn here_document(&mut self, document: HereDocument) -> Result<()> {
        let mut body = String::new();
        while !self.rest.is_empty() {
            let mut line = self.take_while(|c| c != '\n');
            self.eat("\n");
            if document.strips_tabs {
                line = line.trim_start_matches('\t');
            }
            // Bash joins a line that ends in a backslash to the next, and then looks for the end.
            let joins = document.is_expanded
                && line
                    .strip_suffix('\\')
                    .is_some_and(|start| document.delimiter.starts_with(start));
            ensure!(
                !joins,
                "the end of a here-document may be split over two lines"
            );
            if line == document.delimiter {
                break;
            }
            body.extend([line, "\n"]);
        }
        if document.is_expanded {
            self.substitutions_in(&body)?;
        }
        let step = document
            .step
            .and_then(|step| self.found.steps.get_mut(step));
        if let Some(Step::Run(command)) = step {
            command.input = Some(body);
        }
        Ok(())
    }
}
