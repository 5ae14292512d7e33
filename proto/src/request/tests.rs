use std::io::{Read, Write};

use super::*;

type Parsed = (Vec<OwnedRequest>, Result<(), ProtocolError>);

fn request(arguments: &[&str]) -> OwnedRequest {
    arguments.iter().collect()
}

fn feed(queue: &mut RequestQueue, bytes: &[u8]) -> Result<(), ProtocolError> {
    queue.input().extend_from_slice(bytes);
    queue.parse()
}

/// Runs a connection's loop over reads of `read_bytes` each.
fn parse_in_reads(input: &[u8], read_bytes: usize) -> Parsed {
    let mut queue = RequestQueue::default();
    let mut requests = Vec::new();
    let outcome = input.chunks(read_bytes).try_for_each(|read| {
        let outcome = feed(&mut queue, read);
        requests.extend((0..queue.len()).map(|index| queue.get(index).to_owned()));
        queue.clear();
        queue.shrink();
        outcome
    });
    (requests, outcome)
}

/// The same, with every partial request set aside after each read.
fn parse_with_spool(input: &[u8], read_bytes: usize) -> Parsed {
    let (mut queue, mut requests, mut spool) = (RequestQueue::default(), Vec::new(), Vec::new());
    let outcome = input.chunks(read_bytes).try_for_each(|read| {
        let mut outcome = feed(&mut queue, read);
        if queue.needs_restoring() {
            queue.restore(|bytes| (&std::mem::take(&mut spool)[..]).read_exact(bytes)).unwrap();
            outcome = queue.parse();
        }
        requests.extend((0..queue.len()).map(|index| queue.get(index).to_owned()));
        queue.clear();
        queue.set_aside(|bytes| spool.write_all(bytes)).unwrap();
        outcome
    });
    (requests, outcome)
}

#[test]
fn an_abridged_request_keeps_its_first_arguments_and_their_ends() {
    let long = format!("head{}tail", "x".repeat(5000));
    let mut input = Vec::new();
    for words in [&["A", &long, "b"][..], &["many"; 1000], &["C", "d"]] {
        input.extend(format!("*{}\r\n", words.len()).bytes());
        input.extend(words.iter().flat_map(|it| format!("${}\r\n{it}\r\n", it.len()).into_bytes()));
    }
    for read_bytes in [1, 7, 100] {
        let (mut queue, mut requests) = (RequestQueue::default(), Vec::new());
        for read in input.chunks(read_bytes) {
            feed(&mut queue, read).unwrap();
            requests.extend((0..queue.len()).map(|index| queue.get(index).to_owned()));
            queue.clear();
            queue.abridge(4);
            assert!(queue.buffered_bytes() < 200);
        }
        let [first, second, third] = &requests[..] else { panic!("{requests:?}") };
        let [b"A", long, b"b"] = first.as_request().iter().collect::<Vec<_>>()[..] else {
            panic!()
        };
        assert!(long.starts_with(b"head") && long.ends_with(b"tail"));
        assert_eq!(second.as_request().slice(..4).to_owned(), request(&["many"; 4]));
        assert_eq!(*third, request(&["C", "d"]));
    }
}

/// Fills all spare capacity from `input` at every read. Returns the capacities seen.
fn read_greedily(queue: &mut RequestQueue, mut input: &[u8]) -> Vec<usize> {
    let mut capacities = Vec::new();
    while !input.is_empty() {
        queue.clear();
        let buffer = queue.input();
        let (read, rest) = input.split_at(input.len().min(buffer.capacity() - buffer.len()));
        buffer.extend_from_slice(read);
        capacities.push(buffer.capacity());
        queue.parse().unwrap();
        input = rest;
    }
    capacities.dedup();
    capacities
}

fn bulk(length: usize) -> String {
    format!("${length}\r\n{}\r\n", "x".repeat(length))
}

#[test]
fn a_pipeline_parses_the_same_however_it_is_split() {
    let input = format!(
        "*3\r\n$3\r\nSET\r\n$0\r\n\r\n$4\r\na\r\nb\r\n*0\r\n*-1\r\n\r\n \n\
         ECHO \"a\\x41 b\" ''\r\nPING\n*2\r\n{}{}*1\r\n$4\r\nPI",
        bulk(10),
        bulk(100)
    );
    let expected = vec![
        request(&["SET", "", "a\r\nb"]),
        request(&["ECHO", "aA b", ""]),
        request(&["PING"]),
        request(&[&"x".repeat(10), &"x".repeat(100)]),
    ];
    for read_bytes in 1..=input.len() {
        assert_eq!(parse_in_reads(input.as_bytes(), read_bytes), (expected.clone(), Ok(())));
    }
}

#[test]
fn noise_parses_the_same_however_it_is_split() {
    let pieces = ["*", "$", "1", "2", "0", "-", "\r\n", "\r", "\n", "a", " ", "\"", "*1\r\n$1\r\n"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let input: String = (0..12).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let whole = parse_in_reads(input.as_bytes(), input.len());
        assert_eq!(parse_in_reads(input.as_bytes(), random.usize(1..5)), whole, "{input:?}");
        assert_eq!(parse_with_spool(input.as_bytes(), random.usize(1..5)), whole, "{input:?}");
    }
}

#[test]
fn requests_that_were_set_aside_come_back_whole() {
    let input = format!("*3\r\n{}{}{}PING\r\n", bulk(40), bulk(0), bulk(300)).repeat(3);
    let whole = parse_in_reads(input.as_bytes(), input.len());
    assert_eq!(whole.0.len(), 6);
    for read_bytes in 1..400 {
        assert_eq!(parse_with_spool(input.as_bytes(), read_bytes), whole);
    }
}

#[test]
fn bad_frames_get_redis_errors_after_the_good_requests() {
    let long = "1".repeat(64 << 10);
    for (input, message) in [
        ("*\r\n", "invalid multibulk length"),
        ("*01\r\n", "invalid multibulk length"),
        ("*2147483648\r\n", "invalid multibulk length"),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$+1\r\n", "invalid bulk length"),
        ("*1\r\n$536870913\r\n", "invalid bulk length"),
        ("*1\r\n:1\r\n", "expected '$', got ':'"),
        ("*1\r\n*1\r\n", "expected '$', got '*'"),
        ("*1\r\n\r\n", "expected '$', got ' '"),
        ("ECHO \"\\\"\r\n", "unbalanced quotes in request"),
        (&format!("a{long}"), "too big inline request"),
        (&format!("*{long}"), "too big mbulk count string"),
        (&format!("*1\r\n${long}"), "too big bulk count string"),
    ] {
        let mut queue = RequestQueue::default();
        let error = feed(&mut queue, format!("PING\r\n{input}").as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), format!("Protocol error: {message}"));
        assert_eq!((queue.len(), queue.get(0).to_owned()), (1, request(&["PING"])));
        queue.clear();
        assert_eq!((queue.parse(), queue.len()), (Err(error), 0));
    }
}

#[test]
fn limits_are_lower_until_authentication() {
    for (input, outcome) in [
        (format!("*10\r\n{}", bulk(400).repeat(10)), Ok(1)),
        (format!("*11\r\n{}", bulk(1).repeat(11)), Err(ProtocolError::UnauthenticatedCount)),
        (format!("*2\r\n{}$3000\r\n", bulk(2000)), Err(ProtocolError::UnauthenticatedLength)),
        ("a ".repeat(11) + "\n", Err(ProtocolError::UnauthenticatedCount)),
        ("a".repeat(4096), Err(ProtocolError::UnauthenticatedLength)),
        ("*".to_owned() + &"0".repeat(4095), Err(ProtocolError::UnauthenticatedLength)),
        ("\n".repeat(96) + &"a\n".repeat(2000), Ok(1)),
    ] {
        let mut queue = RequestQueue::default();
        queue.set_authenticated(false);
        queue.input().extend(input.as_bytes());
        assert_eq!(queue.parse().map(|()| queue.len()), outcome);
        queue.clear();
        assert!(outcome.is_err() || queue.input().capacity() == 4096);
    }
}

#[test]
fn a_request_over_a_gigabyte_is_refused_at_the_header_that_says_so() {
    // Zeroed pages that are never written cost no memory.
    let header = b"*2\r\n$536870912\r\n";
    let mut input = vec![0; 2 * header.len() + (512 << 20) - 2];
    input[..header.len()].copy_from_slice(header);
    input[header.len() + (512 << 20)..].copy_from_slice(&header[2..]);
    let mut queue = RequestQueue::default();
    *queue.input() = input;
    assert_eq!(queue.parse(), Err(ProtocolError::RequestTooBig));
}

#[test]
fn a_declared_length_allocates_nothing() {
    let mut queue = RequestQueue::default();
    feed(&mut queue, b"*2147483647\r\n$536870912\r\n").unwrap();
    assert_eq!(queue.input().capacity(), 16 << 10);
    assert_eq!((queue.len(), queue.buffered_bytes()), (0, 25));
}

#[test]
fn reads_grow_while_they_fill_the_buffer() {
    let mut queue = RequestQueue::default();
    let capacities = read_greedily(&mut queue, "PING\r\n".repeat(50_000).as_bytes());
    assert_eq!(capacities.iter().map(|bytes| bytes >> 10).collect::<Vec<_>>(), [16, 32, 64]);
}

#[test]
fn a_huge_request_grows_the_buffer_geometrically_and_gives_it_back() {
    for (count, length, capacity_max) in [(1, 5_000_000, 5_100_000), (200, 25_000, 7_600_000)] {
        let mut queue = RequestQueue::default();
        let input = format!("*{count}\r\n{}", bulk(length).repeat(count));
        let capacities = read_greedily(&mut queue, input.as_bytes());
        assert!(capacities.len() < 20, "{capacities:?}");
        assert!(capacities.iter().all(|&bytes| bytes < capacity_max), "{capacities:?}");
        assert_eq!(queue.get(0).len(), count);
        queue.clear();
        assert_eq!(queue.input().capacity(), 64 << 10);
        queue.shrink();
        queue.set_read_max(1000);
        assert_eq!(queue.input().capacity(), 1000);
    }
}

#[test]
fn a_request_can_be_sliced_and_copied() {
    let owned = request(&["ZADD", "board", "1", "al"]);
    let arguments = owned.as_request().slice(1..);
    assert_eq!((arguments.get(0), arguments.get(3)), (Some(&b"board"[..]), None));
    assert_eq!(arguments.iter().next_back(), Some(&b"al"[..]));
    assert!(arguments.slice(3..).is_empty());
    let copy = arguments.slice(..=1).to_owned();
    assert_eq!(copy, request(&["board", "1"]));
    assert_eq!(copy.size_bytes(), 6 + 2 * size_of::<Span>());
}
