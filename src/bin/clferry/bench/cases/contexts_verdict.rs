//! One context or several: the sentence that the timings of the case `contexts` add up to.

use crate::bench::model::names::{IMPLICIT, MIGRATE};
use crate::size;

/// What the two devices are to each other.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Relation {
    Apart,
    OneDevice,
    SharedMemory,
    NoCommonContext,
}

impl Relation {
    /// Whether the method has to move the bytes between such devices.
    pub fn must_move(self, method: &str) -> bool {
        self == Self::Apart || ![IMPLICIT, MIGRATE].contains(&method)
    }
}

/// Times that differ by less than this factor are a tie.
const TIE: f64 = 1.1;

/// `medians` are each method's seconds for `bytes`, or `None` if they are too few to measure.
pub fn verdict(bytes: usize, medians: &[(&str, Option<f64>)], relation: Relation) -> String {
    let caveat = match relation {
        Relation::Apart => "",
        Relation::NoCommonContext => "; no single context can hold both devices",
        Relation::OneDevice => {
            "; both ends are one physical device, so migration need move nothing and is left out, and a copy within that device crosses no link"
        }
        Relation::SharedMemory => {
            "; both devices share the host's memory, so migration need move nothing and is left out"
        }
    };
    let best = |single: bool| {
        let side = medians.iter().filter(|(name, _)| {
            name.starts_with("single-context-") == single && relation.must_move(name)
        });
        let &(name, time) =
            side.min_by(|a, b| a.1.unwrap_or(0.0).total_cmp(&b.1.unwrap_or(0.0)))?;
        let shown =
            time.map_or("no time that stands out from its kernels' own".into(), size::show_time);
        Some((time, format!("{name} takes {shown}")))
    };
    let finding = match (best(true), best(false)) {
        (Some((one, single)), Some((each, multi))) => match one.zip(each) {
            None => format!("one context is too fast to measure: {single}, and {multi}"),
            Some((one, each)) if one > TIE * each => {
                let factor = one / each;
                format!(
                    "a context each is {factor:.1}× as fast as one context: {multi}, and {single}"
                )
            }
            Some((one, each)) if each > TIE * one => {
                let factor = each / one;
                format!(
                    "one context is {factor:.1}× as fast as a context each: {single}, and {multi}"
                )
            }
            Some(_) => {
                format!("one context and a context each are about as fast: {single}, and {multi}")
            }
        },
        (None, Some(each)) => format!("use a context each: {}", each.1),
        (Some(one), None) => format!("use one context: {}", one.1),
        (None, None) => "no method gave the right bytes".into(),
    };
    let advice = match relation {
        _ if !finding.starts_with("one context is") => "",
        Relation::Apart => {
            " The manual advises a context each, but for this pair and size go by the measurement: keep one context, unless you will also use another vendor's device."
        }
        _ => {
            " That says nothing of two cards, for which the manual advises a context each. Run this again with --from and --to naming two GPUs before you choose."
        }
    };
    format!("At {}, {finding}{caveat}.{advice}", size::show(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_too_short_to_measure_gives_no_factor() {
        let medians = [(IMPLICIT, None), (MIGRATE, Some(1.0)), ("clferry", Some(4.0))];
        let sentence = verdict(1, &medians, Relation::Apart);
        assert!(sentence.contains("too fast to measure") && !sentence.contains('×'), "{sentence}");
    }

    #[test]
    fn the_best_method_that_must_move_the_bytes_decides() {
        let copy = "single-context-copy-buffer";
        let table = [
            (
                1.0,
                9.0,
                Relation::Apart,
                "one context is 4.0× as fast as a context each: single-context-migrate takes 1",
            ),
            (
                1.0,
                8.0,
                Relation::OneDevice,
                "a context each is 2.0× as fast as one context: clferry takes 4",
            ),
            (1.0, 8.0, Relation::OneDevice, "one physical device"),
            (1.0, 2.0, Relation::OneDevice, "Run this again with --from and --to"),
            (1.0, 9.0, Relation::Apart, "go by the measurement"),
            (
                1.0,
                2.0,
                Relation::SharedMemory,
                "2.0× as fast as a context each: single-context-copy-buffer",
            ),
            (4.2, 9.0, Relation::Apart, "about as fast"),
        ];
        for (migrate, copied, relation, words) in table {
            let medians = [
                (MIGRATE, Some(migrate)),
                (copy, Some(copied)),
                ("multi-context-pinned", Some(7.0)),
                ("clferry", Some(4.0)),
            ];
            let sentence = verdict(1 << 20, &medians, relation);
            assert!(sentence.starts_with("At 1 MiB, ") && sentence.contains(words), "{sentence}");
        }
        assert!(
            verdict(1, &[("clferry", Some(1.0))], Relation::NoCommonContext)
                .contains("use a context each")
        );
    }
}
