// Divides a workgroup into teams of TEAM invocations, called members, and reduces a value over a team. A team usually
// works along one line: the elements along one axis of a tensor. This file has no entry point.
//
// A team's members are adjacent invocations, unless INTERLEAVED puts neighbouring invocations in neighbouring teams.
// That keeps loads coalesced when neighbouring lines are adjacent in memory.
//
// The prelude gives the teams' constants, TEAM and INTERLEAVED. The op's shader defines `Partial` and `combine`.

const GROUP = 256u;
const TEAMS = GROUP / TEAM;
// From one member of a team to the next, in local invocation indices.
const SPACING = select(1u, TEAMS, INTERLEAVED);

struct Member {
    local: u32,
    // The team's index in the whole launch. A spare team past the last gets the last index, so that its loads stay in
    // bounds.
    team: u32,
    // False in a spare team, whose members reach every barrier and store nothing.
    is_real: bool,
    // The member's index within its team.
    rank: u32,
}

fn member(group: vec3<u32>, local: u32, teams: u32) -> Member {
    let team = (params.first_group + group.x) * TEAMS + select(local / TEAM, local % TEAMS, INTERLEAVED);
    return Member(local, min(team, teams - 1u), team < teams, select(local % TEAM, local / TEAMS, INTERLEAVED));
}

var<workgroup> team_values: array<Partial, GROUP>;

// Combines the values of a team's first `count` members as a tree, and gives every member the result. `combine` must be
// commutative. `mode` is passed on to it, for a shader that reduces in more than one way.
fn team_combine(me: Member, count: u32, value: Partial, mode: u32) -> Partial {
    if TEAM == 1u {
        return value;
    }
    var mine = value;
    team_values[me.local] = mine;
    workgroupBarrier();
    for (var reach = TEAM / 2u; reach > 0u; reach >>= 1u) {
        if (me.rank < reach) & (me.rank + reach < count) {
            mine = combine(mine, team_values[me.local + reach * SPACING], mode);
            team_values[me.local] = mine;
        }
        workgroupBarrier();
    }
    let result = team_values[me.local - me.rank * SPACING];
    workgroupBarrier();
    return result;
}

// `team_combine` over all members. `subgroups.wgsl` replaces it with a faster form.
fn team_total(group: Workgroup, me: Member, value: Partial, mode: u32) -> Partial {
    return team_combine(me, TEAM, value, mode);
}
