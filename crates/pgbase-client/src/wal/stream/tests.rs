//! The stream's decisions, at times that the tests make up.

use std::io::ErrorKind;
use std::sync::LazyLock;

use pgbase_core::CancelToken;

use super::*;

const SEGMENT: u64 = 1 << 20;
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

fn time(milliseconds: u64) -> Instant {
    static ZERO: LazyLock<Instant> = LazyLock::new(Instant::now);
    *ZERO + Duration::from_millis(milliseconds)
}

/// A position, counted from the start of the stream's first segment.
fn at(timeline: u32, offset: u64) -> Position {
    Position { timeline, lsn: Lsn(SEGMENT + offset) }
}

fn state(status_interval: Option<Duration>, stall_timeout: Option<Duration>) -> StreamState {
    let size = WalSegmentSize::new(SEGMENT).unwrap();
    StreamState::new(at(1, 0), size, status_interval, stall_timeout, time(0))
}

fn silent_for(seconds: u64) -> Activity {
    Activity { silence: Duration::from_secs(seconds), ..Activity::default() }
}

fn synced_to(position: Position) -> Progress {
    Progress { written: Some(position), flushed: Some(position) }
}

fn lost() -> Error {
    ClientError::lost(ErrorKind::ConnectionReset)
}

/// A stream that has received a page header, and holds back the 100 bytes of a record after it.
fn inside_a_record() -> StreamState {
    let mut page = [0xD118_u16.to_ne_bytes(), 2_u16.to_ne_bytes()].concat();
    page.extend(1_u32.to_ne_bytes());
    page.extend([SEGMENT, 0, 42].map(u64::to_ne_bytes).concat());
    page.extend([SEGMENT as u32, 8192, 1000].map(u32::to_ne_bytes).concat());
    page.resize(140, 0);
    let mut state = state(None, None);
    state.validate_records(42);
    let header = Item::Wal { start: at(1, 0), bytes: page[..40].to_vec() };
    assert_eq!(state.receive(page).unwrap(), [None, Some(header)]);
    state
}

#[test]
fn a_status_is_due_at_each_interval_and_on_request() {
    let mut periodic = state(Some(Duration::from_secs(10)), None);
    let is_due = |state: &mut StreamState, activity, now| {
        state.after_read(activity, End::Unknown, time(now)).is_status_due
    };
    assert!(!is_due(&mut periodic, silent_for(0), 9_999));
    assert!(is_due(&mut periodic, silent_for(0), 10_000));
    periodic.status(Progress::default(), time(10_000));
    assert!(!is_due(&mut periodic, silent_for(0), 19_999));
    assert!(!periodic.is_status_due_while_blocked(time(10_199)));
    assert!(periodic.is_status_due_while_blocked(time(10_200)));

    let mut on_request = state(None, None);
    assert!(!is_due(&mut on_request, silent_for(86_400), 86_400_000));
    assert!(is_due(&mut on_request, Activity { reply_requested: true, ..silent_for(0) }, 1));
}

#[test]
fn an_idle_server_is_pinged_and_each_ping_syncs() {
    let mut state = state(None, Some(STALL_TIMEOUT));
    let mut pings = |activity, now| {
        let actions = state.after_read(activity, End::Unknown, time(now));
        assert_eq!(actions.is_status_due, actions.pings);
        actions.pings
    };
    assert!(!pings(silent_for(14), 100_000));
    assert!(!pings(Activity { is_inside_message: true, ..silent_for(15) }, 101_000));
    assert!(pings(silent_for(15), 101_000));
    assert!(!pings(silent_for(29), 115_000));
    assert!(pings(silent_for(30), 116_000));
}

#[test]
fn a_flush_is_reported_once_and_only_on_its_own_timeline() {
    let mut state = state(None, None);
    state.receive(vec![1; 500]).unwrap();
    let progress = synced_to(at(1, 500));
    assert!(state.has_new_flush(progress));
    assert_eq!(state.status(progress, time(1)), (at(1, 500).lsn, at(1, 500).lsn));
    assert!(!state.has_new_flush(progress));
    state.switch_timeline(at(2, 400)).unwrap();
    assert_eq!(state.status(progress, time(2)), (Lsn(0), Lsn(0)));
}

#[test]
fn the_stream_is_caught_up_when_it_has_all_that_the_server_has() {
    let mut state = state(None, None);
    state.receive(vec![1; 500]).unwrap();
    for (offset, expected) in [(501, false), (500, true)] {
        let activity = Activity { server_end: Some(at(1, offset).lsn), ..silent_for(0) };
        assert_eq!(state.after_read(activity, End::Unknown, time(0)).is_caught_up, expected);
    }
}

#[test]
fn a_new_timeline_starts_with_its_history_and_a_whole_segment() {
    let mut state = inside_a_record();
    assert!(!state.needs_history());
    state.switch_timeline(at(1, 40)).unwrap_err();
    state.switch_timeline(at(2, 141)).unwrap_err();
    let torn_record = state.switch_timeline(at(3, 40)).unwrap();
    assert!(matches!(torn_record, Some(Item::Wal { start, .. }) if start == at(1, 40)));
    assert_eq!(state.expected(), at(3, 0));
    assert!(state.needs_history());
    assert_eq!(state.receive_history(vec![7]), Item::History { timeline: 3, contents: vec![7] });
    assert!(!state.needs_history());
}

#[test]
fn the_end_is_reached_with_its_last_byte_and_on_its_timeline() {
    let mut state = state(None, None);
    state.receive(vec![1; 500]).unwrap();
    for end in [End::Now, End::After(at(1, 499).lsn), End::At(at(1, 500))] {
        assert!(state.has_reached(end), "{end:?}");
    }
    for end in [End::Unknown, End::After(at(1, 500).lsn), End::At(at(1, 501)), End::At(at(2, 1))] {
        assert!(!state.has_reached(end), "{end:?}");
    }
}

#[test]
fn half_a_record_is_stored_only_on_request_or_as_a_silent_end() {
    let (mut state, end) = (inside_a_record(), End::After(at(1, 100).lsn));
    assert!(state.after_read(silent_for(3600), End::Unknown, time(0)).release.is_none());
    assert!(state.after_read(silent_for(4), end, time(0)).release.is_none());
    assert!(!state.has_reached(end));
    assert!(state.after_read(silent_for(5), end, time(0)).release.is_some());
    assert!(state.has_reached(end));

    let request = Activity { reply_requested: true, ..silent_for(0) };
    assert!(inside_a_record().after_read(request, End::Unknown, time(0)).release.is_some());
}

#[test]
fn an_end_that_does_not_come_is_put_to_the_server_once() {
    let (mut state, end) = (state(None, Some(STALL_TIMEOUT)), at(2, 500));
    assert_eq!(state.overdue_end(End::Unknown, time(0)), None);
    assert_eq!(state.overdue_end(End::At(end), time(100_000)), None);
    assert_eq!(state.overdue_end(End::At(end), time(159_999)), None);
    assert_eq!(state.overdue_end(End::At(end), time(160_000)), Some(end));
    state.confirm_end(end, at(2, 499)).unwrap_err();
    state.confirm_end(end, at(1, 500)).unwrap_err();
    state.confirm_end(end, end).unwrap();
    assert_eq!(state.overdue_end(End::At(end), time(900_000)), None);
}

#[test]
fn a_new_connection_repeats_the_latest_wal_before_anything_is_acknowledged() {
    let mut state = state(None, None);
    state.prove_continuity(None);
    assert!(matches!(state.resume(None), Err(Discontinuity::Unproven)));
    state.receive(vec![1; 500]).unwrap();
    assert!(matches!(state.resume(Some(at(2, 499))), Err(Discontinuity::Unproven)));

    state.resume(Some(at(2, 500))).unwrap();
    assert_eq!(state.expected(), at(1, 0));
    assert_eq!(state.receive(vec![1; 300]).unwrap(), [None, None]);
    assert_eq!(state.status(synced_to(at(1, 500)), time(0)), (at(1, 300).lsn, Lsn(0)));
    let new = Item::Wal { start: at(1, 500), bytes: vec![1; 7] };
    assert_eq!(state.receive(vec![1; 207]).unwrap(), [Some(new), None]);

    state.resume(None).unwrap();
    let error = state.receive(vec![1, 2]).unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(Discontinuity::Overlap(it)) if *it == at(1, 1).lsn)
    );
}

#[test]
fn each_outage_of_a_backup_gets_its_own_time() {
    for (brought_wal, seconds, is_new_outage) in
        [(true, 0, true), (false, 5, true), (false, 4, false)]
    {
        let mut retries = Retries::new(Backoff::for_backup(Some(STALL_TIMEOUT)));
        assert!(retries.after(&lost(), time(0)).unwrap().is_first_of_outage);
        let last = Retry { pause: Duration::from_millis(250), is_first_of_outage: false };
        assert_eq!(retries.after(&lost(), time(90_250)), Some(last));
        retries.note_connection(brought_wal, Duration::from_secs(seconds));
        let retry = retries.after(&lost(), time(90_251));
        assert_eq!(retry.map(|it| it.is_first_of_outage), is_new_outage.then_some(true));
    }
}

#[test]
fn endless_retries_slow_down_until_wal_arrives() {
    let mut retries = Retries::new(Backoff::Forever);
    let pauses: Vec<_> = (0..100)
        .map(|day| retries.after(&lost(), time(day * 86_400_000)).unwrap().pause.as_millis())
        .collect();
    assert_eq!(pauses[..6], [100, 200, 400, 800, 1600, 3200]);
    assert_eq!(pauses[6..], [5000; 94]);
    retries.note_connection(true, Duration::ZERO);
    assert_eq!(retries.after(&lost(), time(0)).unwrap().pause.as_millis(), 100);
}

#[test]
fn a_refusal_is_retried_only_by_an_endless_run_that_is_under_way() {
    let (refusal, settings) = (ClientError::refused("no"), ClientError::Config("no".into()).into());
    for backoff in [Backoff::Never, Backoff::for_backup(None), Backoff::Forever] {
        let mut retries = Retries::new(backoff);
        assert_eq!(retries.after(&refusal, time(0)), None);
        assert_eq!(retries.after(&lost(), time(0)).is_some(), backoff != Backoff::Never);
        assert_eq!(retries.after(&refusal, time(0)).is_some(), backoff == Backoff::Forever);
        assert_eq!(retries.after(&settings, time(0)), None);
        assert_eq!(retries.after(&Error::other("damaged WAL"), time(0)), None);
    }
}

/// Fails at its first write.
struct FullDisk;

impl Sink for FullDisk {
    fn write(&mut self, _: Item) -> Result<()> {
        Err(Error::other("the disk is full"))
    }

    fn progress(&self) -> Progress {
        Progress::default()
    }

    fn finish(self) -> Result<Progress> {
        Ok(self.progress())
    }
}

#[test]
fn a_full_queue_gives_items_back_and_a_failed_sink_gives_its_cause() {
    let (queue, cancel) = (Queue::new(100), CancelToken::new());
    let push = |timeout| queue.push(Item::Wal { start: at(1, 0), bytes: vec![0; 100] }, timeout);
    assert!(push(Duration::ZERO).unwrap().is_none());
    assert!(push(Duration::ZERO).unwrap().is_some());
    let outcome = queue
        .with_sink(FullDisk, &cancel, || (0..3).try_for_each(|_| push(STALL_TIMEOUT).map(drop)));
    assert_eq!(outcome.unwrap_err().to_string(), "the disk is full");
    assert!(cancel.is_cancelled());
}
