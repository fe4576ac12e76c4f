// Attention with the queries and the results in registers, for every adapter. `online_softmax.wgsl` has its terms.
//
// A team of TEAM invocations holds ROWS rows. Each member holds VECTORS vec4s of each row's query and of its result, so
// adjacent members load adjacent vectors. In a step a team takes KEYS keys: its members add up their shares of the
// products, and then each one computes the softmax, and its own columns of the results.
//
// With many rows, all the teams of a workgroup take the same keys, which are STAGED in workgroup memory with two
// barriers for each step. With few rows, as in decoding, KEY_TEAMS teams hold the same rows and load their own keys in
// turn. Each keeps its own softmax, and they are merged at the end, MERGED_ROWS rows at a time.
//
// A head that is too long for a team's registers is not RESIDENT, and its queries are loaded again in each step.
//
// The prelude gives those constants, GROUP, KEY_VECTORS (KEYS / 4), FETCHES, SCALES_QUERIES, SKIPS_HIDDEN, WHOLE_HEADS,
// SHUFFLES, SPACING, `team_sum`, and all that `online_softmax.wgsl` needs.

const ROW_TEAMS = GROUP / TEAM / KEY_TEAMS;
// The vec4s of a query, a key or a value that a team holds.
const WIDTH = TEAM * VECTORS;
const EXCHANGES = (TEAM > 1u) & !SHUFFLES;
const MERGES = KEY_TEAMS > 1u;

// Each of these has a vector for each row, and for each of the member's vectors or for each four keys.
alias RowVectors = array<vec4<T>, ROWS * VECTORS>;
alias RowScores = array<vec4<T>, ROWS * KEY_VECTORS>;
// One invocation's share of a step's keys or values. They are loaded early, so that arithmetic hides the latency.
alias Fetched = array<vec4<T>, FETCHES>;

var<workgroup> staged_keys: array<vec4<T>, select(1u, KEYS * WIDTH, STAGED)>;
var<workgroup> staged_values: array<vec4<T>, select(1u, KEYS * WIDTH, STAGED)>;
var<workgroup> shared_products: array<vec4<T>, select(1u, ROWS * KEY_VECTORS * GROUP, EXCHANGES)>;
var<workgroup> team_results: array<vec4<T>, select(1u, MERGED_ROWS * VECTORS * GROUP, MERGES)>;
// Each team's maximum and sum.
var<workgroup> team_totals: array<vec2<T>, select(1u, MERGED_ROWS * GROUP / TEAM, MERGES)>;

// How many elements of a line of `len` lie at or after `at`. With WHOLE_HEADS, a team's vectors cover a line exactly.
fn elements_from(len: u32, at: u32) -> u32 {
    return select(remaining(len, at), 4u, WHOLE_HEADS);
}

fn key_vector(job: Job, key: u32, inner: u32) -> vec4<T> {
    let at = job.k_start + key * params.k.strides.w + inner * params.k.inner_stride;
    return load4_k(at, params.k.inner_stride, select(0u, elements_from(params.size, inner), key < job.end_key));
}

fn value_vector(job: Job, key: u32, column: u32) -> vec4<T> {
    let at = job.v_start + key * params.v.strides.w + column * params.v.inner_stride;
    return load4_v(at, params.v.inner_stride, select(0u, elements_from(params.value_size, column), key < job.end_key));
}

// A member's vectors of the queries of the rows from `first_row` on, starting at the element `inner`.
fn load_queries(job: Job, first_row: u32, inner: u32, queries: ptr<function, RowVectors>) {
    for (var row = 0u; row < ROWS; row++) { // @unroll
        let start = row_start(params.q, job.matrix, first_row + row);
        for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
            let at = inner + 4u * TEAM * vector;
            let elements = load4_q(start + at * params.q.inner_stride, params.q.inner_stride, elements_from(params.size, at));
            (*queries)[row * VECTORS + vector] = select(elements, elements * params.query_scale, SCALES_QUERIES);
        }
    }
}

// The values that a member multiplies in this step, where they are not staged.
fn own_values(job: Job, first_key: u32, rank: u32) -> Fetched {
    var fetched: Fetched;
    for (var at = 0u; at < FETCHES; at++) { // @unroll
        fetched[at] = value_vector(job, first_key + at / VECTORS, job.first_column + 4u * (rank + at % VECTORS * TEAM));
    }
    return fetched;
}

// The keys or the values that an invocation stages.
fn fetch(job: Job, local: u32, first_key: u32, values: bool) -> Fetched {
    var fetched: Fetched;
    for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
        let at = turn * GROUP + local;
        if values {
            fetched[turn] = value_vector(job, first_key + at / WIDTH, job.first_column + at % WIDTH * 4u);
        } else {
            fetched[turn] = key_vector(job, first_key + at / WIDTH, at % WIDTH * 4u);
        }
    }
    return fetched;
}

fn stage(local: u32, fetched: Fetched, values: bool) {
    for (var turn = 0u; turn < FETCHES; turn++) { // @unroll
        let at = turn * GROUP + local;
        if ((turn + 1u) * GROUP <= KEYS * WIDTH) | (at < KEYS * WIDTH) {
            if values {
                staged_values[at] = fetched[turn];
            } else {
                staged_keys[at] = fetched[turn];
            }
        }
    }
}

// The vec4 number `vector` of the key that comes `key` after the team's first of this step.
fn step_key(job: Job, first_key: u32, key: u32, vector: u32) -> vec4<T> {
    if STAGED {
        return staged_keys[key * WIDTH + vector];
    }
    return key_vector(job, first_key + key, 4u * vector);
}

fn plus_dot(sum: T, a: vec4<T>, b: vec4<T>) -> T {
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

// Adds a member's share of the step's products. `first_vector` is the position in a key of its first vector.
fn add_products(job: Job, first_key: u32, first_vector: u32, queries: ptr<function, RowVectors>, products: ptr<function, RowScores>) {
    for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
        for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
            let at = first_vector + vector * TEAM;
            let a = step_key(job, first_key, 4u * four, at);
            let b = step_key(job, first_key, 4u * four + 1u, at);
            let c = step_key(job, first_key, 4u * four + 2u, at);
            let d = step_key(job, first_key, 4u * four + 3u, at);
            for (var row = 0u; row < ROWS; row++) { // @unroll
                let query = (*queries)[row * VECTORS + vector];
                let sums = (*products)[row * KEY_VECTORS + four];
                (*products)[row * KEY_VECTORS + four] = vec4(plus_dot(sums.x, query, a), plus_dot(sums.y, query, b), plus_dot(sums.z, query, c), plus_dot(sums.w, query, d));
            }
        }
    }
}

// The prelude's `team_sum` calls one of the next two. It adds up the members' shares of the vector number `index` of
// the products, and gives all of them the same bits.
fn sum_by_shuffles(local: u32, index: u32, share: vec4<T>) -> vec4<T> {
    var sum = share;
    for (var round = 0u; round < 5u; round++) { // @unroll
        if (1u << round) < TEAM {
            sum += subgroupShuffleXor(sum, SPACING << round);
        }
    }
    return sum;
}

fn sum_of_shared(local: u32, index: u32, share: vec4<T>) -> vec4<T> {
    if TEAM == 1u {
        return share;
    }
    var sum = vec4<T>();
    for (var member = 0u; member < TEAM; member++) { // @unroll
        sum += shared_products[index * GROUP + local / TEAM * TEAM + member];
    }
    return sum;
}

// The member's vec4 number `vector` of the value that comes `key` after the team's first of this step.
fn step_value(rank: u32, fetched: ptr<function, Fetched>, key: u32, vector: u32) -> vec4<T> {
    if STAGED {
        return staged_values[key * WIDTH + vector * TEAM + rank];
    }
    return (*fetched)[(key * VECTORS + vector) % FETCHES];
}

// Rescales the results, and adds the step's values weighted by `shares`. It finishes one vector before it starts the
// next, so a CPU, which has too few registers for the results, loads and stores each of them only once.
fn add_values(rank: u32, fetched: ptr<function, Fetched>, rescales: array<T, ROWS>, shares: ptr<function, RowScores>, results: ptr<function, RowVectors>) {
    for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
        for (var row = 0u; row < ROWS; row++) { // @unroll
            (*results)[row * VECTORS + vector] *= rescales[row];
        }
        for (var key = 0u; key < KEYS; key++) { // @unroll
            let value = step_value(rank, fetched, key, vector);
            for (var row = 0u; row < ROWS; row++) { // @unroll
                (*results)[row * VECTORS + vector] += (*shares)[row * KEY_VECTORS + key / 4u][key % 4u] * value;
            }
        }
    }
}

// As `add_values`, without the values of hidden keys, since their weight of 0 times a NaN or an infinity would be NaN.
fn add_seen_values(rank: u32, fetched: ptr<function, Fetched>, rescales: array<T, ROWS>, scores: ptr<function, RowScores>, shares: ptr<function, RowScores>, results: ptr<function, RowVectors>) {
    for (var row = 0u; row < ROWS; row++) { // @unroll
        for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
            (*results)[row * VECTORS + vector] *= rescales[row];
        }
        for (var key = 0u; key < KEYS; key++) { // @unroll
            if !is_hidden((*scores)[row * KEY_VECTORS + key / 4u][key % 4u]) {
                for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
                    (*results)[row * VECTORS + vector] += (*shares)[row * KEY_VECTORS + key / 4u][key % 4u] * step_value(rank, fetched, key, vector);
                }
            }
        }
    }
}

// Merges the key teams' results for the MERGED_ROWS rows from `first_row` on. The teams take the vectors in turn.
fn merge_teams(job: Job, local: u32, first_row: u32) {
    // Where this member's peer is in the first key team, and how far it is from one peer to the next.
    let apart = ROW_TEAMS * TEAM;
    let peer = local % apart;
    let busy_teams = min(KEY_TEAMS, (remaining(job.end_key, job.first_key) + KEYS - 1u) / KEYS);
    for (var index = local / apart; index < MERGED_ROWS * VECTORS; index += KEY_TEAMS) {
        let row = index / VECTORS;
        let first_total = (row * GROUP + peer) / TEAM;
        var total = Unnormalized(vec4<T>(), params.lowest, T());
        for (var team = 0u; team < busy_teams; team++) {
            total.row_max = maximum_float(total.row_max, team_totals[first_total + team * ROW_TEAMS].x);
        }
        for (var team = 0u; team < busy_teams; team++) {
            let totals = team_totals[first_total + team * ROW_TEAMS];
            total = with_part(total, Unnormalized(team_results[index * GROUP + team * apart + peer], totals.x, totals.y));
        }
        let column = job.first_column + 4u * (index % VECTORS * TEAM + local % TEAM);
        emit(place_of(job.split, job.matrix, first_row + row), totals_of(total.row_max, total.sum), column, total.results);
    }
}

@compute @workgroup_size(GROUP)
fn attention(group: Workgroup, invocation: Invocation) {
    let local = local_index(group, invocation);
    let job = job_of(group.id.x, ROW_TEAMS * ROWS, 4u * WIDTH);
    // A team's members are SPACING apart. With 2, which only staged teams that shuffle have, neighbouring lanes read the
    // same staged vectors, and NVIDIA's GPUs serve such a pair in one go.
    let rank = local / SPACING % TEAM;
    let team = local / (SPACING * TEAM) * SPACING + local % SPACING;
    let first_row = job.first_row + team % ROW_TEAMS * ROWS;
    let key_team = team / ROW_TEAMS % KEY_TEAMS;

    var queries: RowVectors;
    var results: RowVectors;
    var sights: array<Sight, ROWS>;
    var maxima: array<T, ROWS>;
    var sums: array<T, ROWS>;
    for (var row = 0u; row < ROWS; row++) { // @unroll
        sights[row] = sight_of(job.matrix, first_row + row);
        maxima[row] = params.lowest;
    }
    if RESIDENT {
        load_queries(job, first_row, 4u * rank, &queries);
    }
    var fetched: Fetched;
    if STAGED {
        stage(local, fetch(job, local, job.first_key, false), false);
        workgroupBarrier();
    }

    // The values are fetched while the keys are multiplied, and the next keys while the values are.
    for (var start = job.first_key; start < job.end_key; start += KEY_TEAMS * KEYS) {
        let first_key = start + key_team * KEYS;
        if STAGED {
            fetched = fetch(job, local, start, true);
        } else {
            fetched = own_values(job, first_key, rank);
        }
        var scores = RowScores();
        for (var vector = 0u; 4u * vector < select(params.size, 1u, RESIDENT); vector += WIDTH) {
            if !RESIDENT {
                load_queries(job, first_row, 4u * (vector + rank), &queries);
            }
            add_products(job, first_key, select(vector, 0u, RESIDENT) + rank, &queries, &scores);
        }
        if EXCHANGES {
            for (var row = 0u; row < ROWS; row++) { // @unroll
                for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
                    shared_products[(row * KEY_VECTORS + four) * GROUP + local] = scores[row * KEY_VECTORS + four];
                }
            }
        }
        if STAGED {
            stage(local, fetched, true);
        }
        if STAGED | EXCHANGES {
            workgroupBarrier();
        }

        if STAGED {
            fetched = fetch(job, local, start + KEYS, false);
        }
        var shares: RowScores;
        var rescales: array<T, ROWS>;
        var hides = false;
        for (var row = 0u; row < ROWS; row++) { // @unroll
            var peak = peak_of(maxima[row]);
            for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
                let index = row * KEY_VECTORS + four;
                let key = first_key + 4u * four;
                scores[row * KEY_VECTORS + four] = cut_off(sights[row], key, masked(sights[row], key, team_sum(local, index, scores[row * KEY_VECTORS + four]) * params.scale));
                peak = with_scores(peak, scores[row * KEY_VECTORS + four]);
            }
            let row_max = maximum_of(peak);
            rescales[row] = weight(maxima[row], row_max);
            // One hidden score makes the whole probe -inf.
            hides |= is_hidden(peak.probe);
            var added = vec4<T>();
            for (var four = 0u; four < KEY_VECTORS; four++) { // @unroll
                shares[row * KEY_VECTORS + four] = weights(scores[row * KEY_VECTORS + four], row_max);
                added += shares[row * KEY_VECTORS + four];
            }
            maxima[row] = row_max;
            sums[row] = sums[row] * rescales[row] + sum_of(added);
        }
        if SKIPS_HIDDEN & hides {
            add_seen_values(rank, &fetched, rescales, &scores, &shares, &results);
        } else {
            add_values(rank, &fetched, rescales, &shares, &results);
        }
        if STAGED {
            stage(local, fetched, false);
        }
        if STAGED | EXCHANGES {
            workgroupBarrier();
        }
    }

    if !MERGES {
        for (var row = 0u; row < ROWS; row++) { // @unroll
            let place = place_of(job.split, job.matrix, first_row + row);
            let totals = totals_of(maxima[row], sums[row]);
            for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
                emit(place, totals, job.first_column + 4u * (vector * TEAM + rank), results[row * VECTORS + vector]);
            }
        }
        return;
    }
    for (var first = 0u; first < ROWS; first += MERGED_ROWS) {
        for (var row = 0u; row < ROWS; row++) { // @unroll
            let slot = row - first;
            if slot < MERGED_ROWS {
                for (var vector = 0u; vector < VECTORS; vector++) { // @unroll
                    team_results[(slot * VECTORS + vector) * GROUP + local] = results[row * VECTORS + vector];
                }
                if rank == 0u {
                    team_totals[(slot * GROUP + local) / TEAM] = vec2(maxima[row], sums[row]);
                }
            }
        }
        workgroupBarrier();
        merge_teams(job, local, first_row + first);
        workgroupBarrier();
    }
}
