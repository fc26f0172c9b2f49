use std::fs;

use serde_json::json;

use super::Kind;
use super::*;
use crate::state::{RunId, State};

struct Fixture {
    _home: tempfile::TempDir,
    state: State,
    run: RunId,
}

impl Fixture {
    fn with_four_records() -> (Self, Log) {
        let home = tempfile::tempdir().unwrap();
        let state = State::under(home.path());
        let run = RunId::new("demo".parse().unwrap());
        let log = Log::create(
            &state,
            run.clone(),
            state.claim(&run.name).unwrap().unwrap(),
        )
        .unwrap();
        (0..4).for_each(|n| log.append(Kind::Exec, &json!({ "n": n })).unwrap());
        (
            Self {
                _home: home,
                state,
                run,
            },
            log,
        )
    }

    fn verify(&self) -> Result<Condition, String> {
        let public = Key::load(&self.state).unwrap().public();
        verify(&self.state, &self.run, &public)
            .map(|verified| verified.condition)
            .map_err(|error| error.to_string())
    }

    fn rewrite(&self, change: impl Fn(&mut Vec<String>)) {
        let path = self.state.log_path(&self.run);
        let mut lines = fs::read_to_string(&path)
            .unwrap()
            .split_inclusive('\n')
            .map(String::from)
            .collect();
        change(&mut lines);
        fs::write(path, lines.concat()).unwrap();
    }

    fn recover(&self) {
        let live = self.state.claim(&self.run.name).unwrap().unwrap();
        let (log, intact) = Log::resume(&self.state, live).unwrap().unwrap();
        log.close(&json!({ "ended": "crashed", "intact": intact }))
            .unwrap();
    }
}

const TAMPERINGS: [fn(&mut Vec<String>); 7] = [
    |lines| lines[1] = lines[1].replace(r#""n":1"#, r#""n":7"#),
    |lines| drop(lines.remove(0)),
    |lines| drop(lines.remove(2)),
    |lines| lines.insert(1, lines[1].clone()),
    |lines| lines.swap(1, 2),
    |lines| lines.truncate(2),
    |lines| lines.clear(),
];

#[test]
fn every_tampering_with_an_ended_log_is_detected() {
    let edit_end: fn(&mut Vec<String>) = |lines| lines[4] = lines[4].replace("exited", "signalled");
    for tamper in TAMPERINGS.into_iter().chain([
        edit_end,
        |lines| drop(lines.pop()),
        |lines| lines.push("x".into()),
    ]) {
        let (fixture, log) = Fixture::with_four_records();
        assert_eq!(fixture.verify(), Ok(Condition::Running));
        log.close(&json!({ "ended": "exited" })).unwrap();
        assert_eq!(fixture.verify(), Ok(Condition::Ended));
        fixture.rewrite(tamper);
        assert!(fixture.verify().is_err());
    }
}

#[test]
fn a_crash_in_the_middle_of_a_record_is_not_tampering() {
    let (fixture, log) = Fixture::with_four_records();
    drop(log);
    fixture.rewrite(|lines| lines[3].truncate(20));
    assert_eq!(fixture.verify(), Ok(Condition::Crashed));
    fixture.recover();
    assert_eq!(fixture.verify(), Ok(Condition::Crashed));
    assert_eq!(
        last_record(&fixture.state.log_path(&fixture.run))
            .unwrap()
            .unwrap()
            .seq,
        3
    );
}

#[test]
fn recovery_does_not_launder_a_tampered_log() {
    for tamper in TAMPERINGS {
        let (fixture, log) = Fixture::with_four_records();
        drop(log);
        fixture.rewrite(tamper);
        assert!(fixture.verify().is_err());
        fixture.recover();
        assert!(fixture.verify().is_err());
    }
}

#[test]
fn a_lasting_record_can_be_checked_alone() {
    let (fixture, log) = Fixture::with_four_records();
    let line = log
        .append_lasting(Kind::Receipt, &json!({ "outcome": "refused" }))
        .unwrap();
    let public: PublicKey = Key::load(&fixture.state)
        .unwrap()
        .public()
        .to_string()
        .parse()
        .unwrap();
    assert!(public.signed(line.as_bytes()));
    assert!(!public.signed(line.replace("refused", "succeeded").as_bytes()));
}
