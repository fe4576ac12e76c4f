// Splits a workgroup into teams of TEAM invocations, each of which works along one line of elements.
//
// With INTERLEAVED, neighbouring invocations are in neighbouring teams. That keeps loads adjacent when
// the lines lie side by side in memory. The prelude gives TEAM, INTERLEAVED and T.

const GROUP = 256u;
const TEAMS = GROUP / TEAM;
// From one member of a team to the next, in local invocation indices.
const SPACING = select(1u, TEAMS, INTERLEAVED);

struct Member {
    local: u32,
    // The team's number in the whole launch. Past the last team it is the last, so that loads stay in bounds.
    team: u32,
    // False past the last team: such invocations meet every barrier and store nothing.
    is_real: bool,
    rank: u32,
}

fn member(group: vec3<u32>, local: u32, teams: u32) -> Member {
    let team = (params.first_group + group.x) * TEAMS + select(local / TEAM, local % TEAMS, INTERLEAVED);
    return Member(local, min(team, teams - 1u), team < teams, select(local % TEAM, local / TEAMS, INTERLEAVED));
}

var<workgroup> team_values: array<Partial, GROUP>;

// Combines, as a tree, the values of a team's first `count` members. Every member gets the result.
// The shader gives `Partial` and `combine`, which must be commutative and also gets `how`.
fn team_combine(me: Member, count: u32, value: Partial, how: u32) -> Partial {
    if TEAM == 1u {
        return value;
    }
    var mine = value;
    team_values[me.local] = mine;
    workgroupBarrier();
    for (var reach = TEAM / 2u; reach > 0u; reach >>= 1u) {
        if (me.rank < reach) & (me.rank + reach < count) {
            mine = combine(mine, team_values[me.local + reach * SPACING], how);
            team_values[me.local] = mine;
        }
        workgroupBarrier();
    }
    let result = team_values[me.local - me.rank * SPACING];
    workgroupBarrier();
    return result;
}

// The same over all members. `subgroups.wgsl` has a faster one.
fn team_total(group: Workgroup, me: Member, value: Partial, how: u32) -> Partial {
    return team_combine(me, TEAM, value, how);
}
