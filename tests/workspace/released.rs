//! Changes that version 0.1.0 has held, as it stored them.

use crate::common::write;
use crate::project::{Project, Succeeded};

const OLD: &str = r#"{"type":"file","digest":"sha256:01d09d19c2139a46aebfb577780d123d7396e97201bc7ead210a2ebff8239dee","size":4,"mode":420}"#;
const JOURNAL: &str = r#"
{"v":1,"change":{"root":"ROOT","path":".envrc","before":OLD,"after":"files/f8423a25697258c3","reason":"an editor, shell or agent loads it"}}
{"v":1,"change":{"root":"ROOT","path":"a","before":OLD,"after":"review/a"}}
{"v":1,"change":{"root":"ROOT","path":"d","before":null,"after":"review/d"}}
{"v":1,"change":{"root":"ROOT","path":"d/b","before":null,"after":"review/d/b"}}
{"v":1,"change":{"root":"ROOT","path":"gone","before":OLD,"after":null}}
{"v":1,"change":{"root":"ROOT","path":"opencode.json","before":null,"after":"review/opencode.json","held_back":true,"reason":"an editor, shell or agent loads it"}}
{"v":1,"change":{"root":"ROOT","path":"cut-sh"#;

#[test]
fn changes_held_by_the_released_version_can_be_applied_and_undone() {
    let project = Project::plain("echo old | tee .envrc a > gone; chmod 644 .envrc a gone");
    let held = project
        .home()
        .join(".local/state/nemogate/held/20270104T134236.319939Z-t");
    let root = project.host("pwd");
    write(
        held.join("changes.jsonl"),
        JOURNAL.replace("OLD", OLD).replace("ROOT", root.trim()),
    );
    for place in [
        "files/f8423a25697258c3",
        "review/a",
        "review/d/b",
        "review/opencode.json",
    ] {
        write(held.join(place), "new\n");
    }
    let before = project.listing();
    assert_eq!(
        project.changes("diff").succeeded().matches("+new").count(),
        4
    );
    project.changes("apply").succeeded();
    assert_eq!(
        project.host("cat .envrc a d/b; ls"),
        "new\nnew\nnew\na\nd\n"
    );
    project.nemogate("undo").succeeded();
    assert_eq!(project.listing(), before);
    project.changes("apply --protected").succeeded();
    assert_eq!(project.host("cat opencode.json"), "new\n");
}
