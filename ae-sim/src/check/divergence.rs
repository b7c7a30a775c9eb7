//! Explains why two runs of one seed differ.

use super::run::{REPORTED_EVENT_COUNT, RunResult};

/// Returns `None` if the two detailed runs are the same.
pub(super) fn describe_divergence(first: &RunResult, second: &RunResult) -> Option<String> {
    let details = if first.fingerprint != second.fingerprint {
        describe_first_difference(first, second)
    } else if first.failure.is_some() != second.failure.is_some() {
        "Both runs had the same trace, and only one failed.\n".into()
    } else {
        return None;
    };
    Some(format!(
        "does not repeat, so the program is not deterministic. Check for state that one run leaves to the next, \
         such as a static or the counter of select!, and try check_isolated.\n\n{details}"
    ))
}

fn get_event(run: &RunResult, index: usize) -> Option<&(u64, String)> {
    run.events.get(index - run.omitted_event_count)
}

fn describe_first_difference(first: &RunResult, second: &RunResult) -> String {
    let first_retained_index = first.omitted_event_count.max(second.omitted_event_count);
    let mut index = first_retained_index;
    while get_event(first, index).is_some() && get_event(first, index) == get_event(second, index) {
        index += 1;
    }
    if index == first_retained_index && index > 0 {
        return format!(
            "They differ within their first {index} events, which were not retained.\n"
        );
    }

    let context_start = index.saturating_sub(REPORTED_EVENT_COUNT).max(first_retained_index);
    let shared_lines: String = (context_start..index)
        .filter_map(|index| get_event(first, index))
        .map(|(_, line)| line.as_str())
        .collect();
    let [first_line, second_line] = [first, second]
        .map(|run| get_event(run, index).map_or("  no more events\n", |(_, line)| line));
    let hint = if first_line == second_line {
        "They differ in bytes past those shown, or in when a host woke just before.\n"
    } else {
        ""
    };
    format!(
        "Both runs had\n{shared_lines}Then one had\n{first_line}and the other\n{second_line}{hint}"
    )
}
