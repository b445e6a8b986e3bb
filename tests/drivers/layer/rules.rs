//! What the layer has been told to do, and what it has counted.
//!
//! Orders come from `TEST_LAYER` and from `layer_tell`, separated by `;`:
//!
//! | Order | Effect |
//! |---|---|
//! | `fail CALL` | the call returns `CL_OUT_OF_RESOURCES` |
//! | `late CALL` | the command is taken, does nothing, and its event reports that code |
//! | `drop CALL` | the command is taken, does nothing, and reports success |
//! | `hold CALL` | the command does not start until `release` |
//! | `delay CALL us=N` | the call takes that much longer |
//! | `release`, `clear` | lets held commands go; forgets the rules above |
//! | `set NAME VALUE` | a setting; see `persona.rs` |
//!
//! `CALL` is part of a function's name, or `*`. `nth=N` limits a rule to the Nth call that fits it,
//! `min=N` to commands of at least N bytes, and `device=N` to queues of that device.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Fail,
    Late,
    Drop,
    Hold,
    Delay,
}

struct Rule {
    action: Action,
    call: String,
    options: BTreeMap<String, usize>,
    seen: usize,
}

static RULES: Mutex<Vec<Rule>> = Mutex::new(Vec::new());
static SETTINGS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());
static COUNTS: Mutex<BTreeMap<&str, i64>> = Mutex::new(BTreeMap::new());
static PEAKS: Mutex<BTreeMap<&str, i64>> = Mutex::new(BTreeMap::new());

pub fn count(name: &'static str, change: i64) {
    let mut counts = COUNTS.lock().unwrap();
    let now = counts.entry(name).or_default();
    *now += change;
    let mut peaks = PEAKS.lock().unwrap();
    peaks.entry(name).and_modify(|peak| *peak = (*now).max(*peak)).or_insert(*now);
}

/// Prints the most of each kind of object that were live at once, as `peak NAME COUNT`.
pub extern "C" fn print_peaks() {
    let peaks = PEAKS.lock().unwrap();
    let levels = setting("mipmaps").map(|_| "levels");
    let pins = setting("old-pages").map(|_| ["pins", "on pins", "pinning", "device copies"]);
    for name in ["contexts", "queues", "mems", "code", "events", "maps"]
        .into_iter()
        .chain(levels)
        .chain(pins.into_iter().flatten())
    {
        eprintln!("peak {name} {}", peaks.get(name).unwrap_or(&0));
    }
}

pub fn setting(name: &str) -> Option<String> {
    SETTINGS.lock().unwrap().get(name).cloned()
}

pub fn tell(orders: &str) {
    for order in orders.split(';') {
        let words: Vec<_> = order.split_whitespace().collect();
        let action = match words[..] {
            [] => continue,
            ["clear"] => {
                RULES.lock().unwrap().clear();
                continue;
            }
            ["release"] => {
                crate::commands::release();
                continue;
            }
            ["set", name, ..] => {
                SETTINGS.lock().unwrap().insert(name.into(), words[2..].join(" "));
                continue;
            }
            ["fail", _, ..] => Action::Fail,
            ["late", _, ..] => Action::Late,
            ["drop", _, ..] => Action::Drop,
            ["hold", _, ..] => Action::Hold,
            ["delay", _, ..] => Action::Delay,
            _ => panic!("unknown order: {order}"),
        };
        let option =
            |word: &&str| word.split_once('=').map(|(k, v)| (k.into(), v.parse().unwrap()));
        let options = words[2..].iter().map(|word| option(word).unwrap()).collect();
        RULES.lock().unwrap().push(Rule {
            action,
            call: words[1].replace('*', ""),
            options,
            seen: 0,
        });
    }
}

/// What to do to this call. Only a command has a device and a size.
pub fn consult(call: &'static str, command: Option<(usize, usize)>) -> Option<Action> {
    count(call, 1);
    let mut rules = RULES.lock().unwrap();
    let (action, micros) = rules.iter_mut().find_map(|rule| {
        let option = |name: &str| rule.options.get(name).copied();
        let fits = call.contains(&rule.call)
            && (command.is_some() || matches!(rule.action, Action::Fail | Action::Delay))
            && option("device").is_none_or(|only| command.is_some_and(|c| c.0 == only))
            && option("min").is_none_or(|min| command.is_some_and(|c| c.1 >= min));
        rule.seen += usize::from(fits);
        let due = fits && option("nth").is_none_or(|nth| nth == rule.seen);
        due.then(|| (rule.action, option("us").unwrap_or(0)))
    })?;
    drop(rules);
    count("fired", 1);
    std::thread::sleep(Duration::from_micros(micros as u64));
    Some(action)
}

pub fn fails(call: &'static str) -> bool {
    consult(call, None) == Some(Action::Fail)
}

/// Gives orders.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn layer_tell(orders: *const c_char) {
    tell(unsafe { CStr::from_ptr(orders) }.to_str().unwrap());
}

/// Reads a count: of calls by a function's name, of `fired` rules, of `violations` of the rule on
/// concurrent writes, of `deferred` commands, or of live `contexts`, `queues`, `mems`, `events`,
/// `maps` or `code`, which is programs and kernels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn layer_count(name: *const c_char) -> i64 {
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
    COUNTS.lock().unwrap().get(name).copied().unwrap_or(0)
}
