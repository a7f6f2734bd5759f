//! Drives `Peer.java` over a pipe, and reads HotSpot's log to check what it compiled.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use super::timing::Side;
use super::vm::course::Course;

const SOURCE: &str = include_str!("../Peer.java");
/// How the loop, and any callee, are named in the log.
const LOOP: &str = "Loop::pass";
const CALLEE: &str = "::method";
const C2_TIER: &str = "4";
const MOST_WARM_UP_ROUNDS: usize = 2000;

pub struct Jvm {
    pub name: String,
    inlines: bool,
    process: RefCell<(Child, BufReader<ChildStdout>)>,
    log: File,
    directory: PathBuf,
}

impl Jvm {
    /// The JDK in `JAVA_HOME`, or else on the path, or why there is none to race.
    pub fn start(inlines: bool) -> Result<Jvm, String> {
        let home = std::env::var_os("JAVA_HOME").map(|home| Path::new(&home).join("bin"));
        let tool = |name| Command::new(home.clone().unwrap_or_default().join(name));
        let version = tool("java").arg("-version").output().map_err(|_| "no java was found")?;
        let version = String::from_utf8_lossy(&version.stderr);
        let name = version.lines().find(|line| line.contains("Server VM"));
        let name = name.ok_or("java is not HotSpot's server VM")?.to_owned();
        tool("javac").arg("-version").output().map_err(|_| "no javac was found")?;

        let directory = format!("race-{}", std::process::id());
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(directory);
        fs::create_dir_all(&directory).expect("a directory for Java");
        let (source, log) = (directory.join("Peer.java"), directory.join("log"));
        fs::write(&source, SOURCE).expect("room for the source");
        assert!(tool("javac").arg(source).status().expect("javac").success(), "javac failed");

        let mut java = tool("java");
        // With -Xbatch a compilation is in the log by the time that the round which caused it ends.
        java.args(["-Xbatch", "-XX:+UseSerialGC", "-XX:+UnlockDiagnosticVMOptions"]);
        java.args(["-XX:+DisplayVMOutputToStderr", "-XX:+PrintCompilation", "-XX:+PrintInlining"]);
        java.args(["-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,*::pass*"]);
        java.args((!inlines).then_some("-XX:CompileCommand=dontinline,Loop$*::method"));
        java.arg("-cp").arg(&directory).arg("Peer").arg(&directory);
        java.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = java.stderr(File::create(&log).expect("a log")).spawn().expect("java");
        let replies = BufReader::new(child.stdout.take().expect("a pipe"));
        let log = File::open(log).expect("the log");
        Ok(Jvm { name, inlines, process: RefCell::new((child, replies)), log, directory })
    }

    /// Gives `race` a round of Java's loop over the receivers of `course`, compiled by C2.
    /// `call` is "virtual" or "interface".
    pub fn with_loop<T>(
        &self,
        call: &str,
        course: &Course<'_>,
        race: impl FnOnce(Side<'_>) -> T,
    ) -> T {
        let workload = course.workload;
        let field = |class| course.world.receiver(class, 0).field(0).to_string();
        let fields: Vec<_> = (0..workload.degree()).map(field).collect();
        let order: String = workload.classes.iter().map(|class| format!("{class:x}")).collect();
        self.ask(&format!("load {call} {} {order}", fields.join(",")));
        let sum = (course.sum * workload.passes as u64).to_string();
        let round = || {
            let reply = self.ask(&format!("run {}", workload.passes));
            let (nanoseconds, result) = reply.split_once(' ').expect("a time and a sum");
            assert_eq!(result, sum, "Java's results differ");
            nanoseconds.parse::<f64>().expect("a time") / workload.calls_in_round() as f64
        };

        // What came before is about the last cell's classes.
        self.news();
        let mut log = String::new();
        let is_warm = (0..MOST_WARM_UP_ROUNDS).any(|_| {
            self.ask("warm");
            log += &self.news();
            self.is_warm(&log, fields.len())
        });
        assert!(is_warm, "C2 did not compile the loop and its callees:\n{log}");
        self.check_inlining(&log, fields.len());
        round();
        let result = race(&round);
        let news = self.news();
        let changed = news.lines().find(|line| is_c2_compilation(line, LOOP));
        assert_eq!(changed, None, "HotSpot replaced the loop while it was timed");
        result
    }

    /// Whether C2 has compiled the loop, and every callee that the loop cannot have inlined.
    fn is_warm(&self, log: &str, classes: usize) -> bool {
        let live = |method: &str| {
            let lines = log.lines().filter(|line| is_c2_compilation(line, method));
            lines.map(|line| if line.contains("made ") { -1 } else { 1 }).sum::<i32>() > 0
        };
        let callees = if self.inlines && classes <= 2 { 0 } else { classes };
        live(LOOP) && (0..callees).all(|class| live(&format!("$C{class}{CALLEE}")))
    }

    /// Checks C2's decisions, which follow its last compilation of the loop.
    fn check_inlining(&self, log: &str, classes: usize) {
        let lines: Vec<_> = log.lines().collect();
        let last =
            lines.iter().rposition(|it| is_c2_compilation(it, LOOP) && !it.contains("made "));
        let after = lines[last.expect("a compiled loop") + 1..].iter();
        let decisions = after.filter(|line| line.trim_start().starts_with('@'));
        let calls: Vec<_> = decisions.filter(|line| line.contains(CALLEE)).collect();
        let inlined = calls.iter().any(|line| line.contains("inline (hot)"));
        let expected = self.inlines && classes <= 2;
        assert!(!calls.is_empty() && inlined == expected, "C2 inlined unexpectedly:\n{log}");
    }

    fn ask(&self, request: &str) -> String {
        let (child, replies) = &mut *self.process.borrow_mut();
        let requests = child.stdin.as_mut().expect("a pipe");
        let mut reply = String::new();
        let asked = requests.write_all(format!("{request}\n").as_bytes());
        let answered = asked.and_then(|()| replies.read_line(&mut reply));
        assert!(answered.is_ok_and(|len| len > 0), "Java stopped:\n{}", self.news());
        reply.trim_end().into()
    }

    /// What HotSpot has logged since the last call.
    fn news(&self) -> String {
        let mut bytes = Vec::new();
        (&self.log).read_to_end(&mut bytes).expect("the log");
        String::from_utf8_lossy(&bytes).into()
    }
}

/// Whether `line` is about C2's code for all of `method`; `%` marks code for one of its loops.
fn is_c2_compilation(line: &str, method: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let names_it = |pair: &[&str]| pair[0] == C2_TIER && pair[1].contains(method);
    !line.contains(['%', '@']) && words.windows(2).any(names_it)
}

impl Drop for Jvm {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it. A failure here leaves only a stray directory.
        let _ = self.process.get_mut().0.wait();
        let _ = fs::remove_dir_all(&self.directory);
    }
}
