# What kbench runs inside a task's sandbox, one function a call (see guard.py).
# Each reports in lines of `word text`, and `end` shows that it ran to its end.

unset KBENCH_SOURCE
shopt -s nullglob dotglob

processes() {
    local entry status own=" $$ " pid=$PPID
    while ((pid > 0)) && read -r status <"/proc/$pid/stat"; do
        own+="$pid "
        status=${status##*) ? }
        pid=${status%% *}
    done 2>/dev/null
    for entry in /proc/[0-9]*; do
        if [[ $own != *" ${entry#/proc/} "* ]] && read -r status <"$entry/stat" && [[ ${status##*) } != Z* ]]; then
            echo "process ${entry#/proc/}"
        fi
    done 2>/dev/null
}

now() {
    local time=${EPOCHREALTIME:-$(date +%s.%N)}
    echo "now ${time/,/.}"
}

# Sets `folders` to those of the PATH, each once.
find_path() {
    local IFS=: folder known
    folders=()
    for folder in $PATH; do
        for known in "${folders[@]}"; do [[ $folder -ef $known ]] && continue 2; done
        [[ $folder == /* && -d $folder ]] && folders+=("$folder")
    done
}

# Sets `sites` to the folders that the Pythons on the PATH import from.
find_sites() {
    local IFS=: folder
    sites=($PYTHONPATH)
    for folder in $PATH ~/.local/bin /home/*/.local/bin ${PYTHONUSERBASE:+"$PYTHONUSERBASE/bin"}; do
        [[ $folder == ?*/bin ]] && sites+=("${folder%/bin}"/lib/python3*/{,site-packages/,dist-packages/})
    done
}

# begin: what there is before the agent.
begin() {
    local folder names
    now
    processes
    echo "shell $BASH"
    # No program can set a change time back, but only GNU's find compares one with a time.
    hash find && find / -maxdepth 0 -newerct @1 >/dev/null && echo "find ${BASH_CMDS[find]}"
    find_path
    for folder in "${folders[@]}"; do
        names=("$folder"/*)
        printf 'program %s\n' "${names[@]##*/}"
    done
    names=(/tests/*)
    ((${#names[@]})) && echo has_tests
    sleep 0.01 # the clock of files lags by up to this much
    echo end
} 2>/dev/null

# since FIND_ARGUMENT...: find, for what has changed since the agent began
since() { "$KBENCH_FIND" "$@" -newerct "@$KBENCH_SINCE" ${KBENCH_UNTIL:+! -newerct "@$KBENCH_UNTIL"} -print; }

# changed PATH...: which of these files, of the files in these folders, or of those that they link to, have changed
changed() {
    if (($#)); then
        since "$@" -name __pycache__ -prune -o ! -type d
        "$KBENCH_FIND" -L "$@" -maxdepth 0 -type f -newerct "@$KBENCH_SINCE" -exec readlink -f -- {} + |
            while IFS= read -r file; do since "$file"; done
    fi | while IFS= read -r file; do echo "changed $file"; done
    echo end
} 2>/dev/null

# Asks a Python where it would take its standard library and test runner from, without importing them.
ASK_PYTHON='import os, sys
tools = {"sitecustomize", "usercustomize", "pytest", "_pytest", "pluggy"}
home = os.listdir(os.path.dirname(os.__file__))
tools.update(getattr(sys, "stdlib_module_names", None) or [name.split(".")[0] for name in home])
for folder in sys.path:
    wanted = tools if folder else tools.intersection(sys.argv[1:])
    folder = os.path.abspath(folder)
    if os.path.isfile(folder): print("uses " + folder)
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.endswith(".pth") or name == "__pycache__" and wanted is tools or name.split(".")[0] in wanted:
            print("uses " + os.path.join(folder, name))
for line in open("/proc/self/maps"):
    if " /" in line: print("uses " + line[line.index(" /") + 1:-1])'

# tools WORKDIR PYTHONS MODULE...: which of the verifier's programs, libraries and Python files have changed.
tools() {
    local workdir=$1 pythons=$2 python site line file
    local -A used=()
    shift 2
    find_path
    { since "${folders[@]/%//}" -mindepth 1 -maxdepth 1; since -L "${folders[@]/%//}" -maxdepth 1 -type f; } |
        while IFS= read -r file; do echo "program $file"; done
    while read -r _ _ _ _ _ file; do [[ $file == /* ]] && used[$file]=; done <"/proc/$$/maps"
    [[ $BASH_ENV ]] && used[$BASH_ENV]=
    for python in $pythons; do
        # With -v it names each file as it loads it, also if that file then ends the process.
        while IFS= read -r line; do
            case $line in
            "uses "*) used[${line#uses }]= ;;
            "# code object from /"*) used[${line#*from }]= ;;
            "# /"*" matches /"*) used[${line#* matches }]= ;;
            "# code object from '/"*) file=${line#*\'} && used[${file%\'}]= ;;
            esac
        done < <(cd "$workdir" && "$python" -B -v -c "$ASK_PYTHON" "$@" 2>&1 </dev/null)
        find_sites
        for site in "${sites[@]}"; do for file in "${site%/}"/*.pth; do used[$file]=; done; done
    done
    # Any run of Python may have left compiled files, and Python trusts them over the source.
    since "${!used[@]}" -path '*/__pycache__/*.pyc' | while IFS= read -r file; do printf '%s\0' "$file"; done |
        xargs -0r rm -f --
    for file in "${!used[@]}"; do
        [[ $file != *.pth ]] || grep -qaE '^import[[:space:]]' -- "$file" || unset 'used[$file]'
    done
    changed "${!used[@]}"
} 2>/dev/null

# shadowing PROGRAM...: those for which the verifier has since installed a program of the same name
shadowing() {
    local KBENCH_SINCE=$KBENCH_UNTIL KBENCH_UNTIL= file folder
    find_path
    for file; do
        for folder in "${folders[@]}" ~/.local/bin; do
            [[ -e $folder/${file##*/} && ! $folder/${file##*/} -ef $file && $(since "$folder/${file##*/}") ]] &&
                echo "shadows $file"
        done
    done
    echo end
} 2>/dev/null

# written TIME PATH...: the files here that have changed since, but for the logs of running processes
written() {
    local KBENCH_SINCE=$1 KBENCH_UNTIL= file stream streams=(/proc/[0-9]*/fd/[12])
    shift
    now
    since "$@" \( -name __pycache__ -o -name .pytest_cache \) -prune -o ! -type d | while IFS= read -r file; do
        for stream in "${streams[@]}"; do [[ $file -ef $stream ]] && continue 2; done
        echo "written $file"
    done
    echo end
} 2>/dev/null

# move FROM TO: the tests, before a control run
move() {
    [[ $1 == "$2" ]] || { rm -rf -- "$2"; mv -- "$1" "$2"; }
    make_folder /logs/verifier
    empty_folder /logs/verifier
    : >/logs/verifier/control.log
    chmod 666 /logs/verifier/control.log
    echo end
}

# restore ARCHIVE PATH...: make these files what they are in the archive, or absent
restore() {
    local archive=$1 stage=$1.d file
    shift
    [[ -s $archive ]] && mkdir "$stage" && tar -xf "$archive" -C "$stage"
    for file; do
        if [[ -e $stage$file || -L $stage$file ]]; then mv -f -- "$stage$file" "$file"; else rm -f -- "$file"; fi
        hash -r
    done
    echo end
}

make_folder() {
    [[ -L $1 || (-e $1 && ! -d $1) ]] && echo "found $1" && rm -f -- "$1"
    [[ -d $1 ]] || mkdir -p -m 777 -- "$1"
}

empty_folder() {
    local entries=("$1"/*) reward
    ((${#entries[@]})) || return 0
    for reward in "$1"/reward.*; do echo "found $reward"; done
    find "$1" -mindepth 1 -delete
}

# empty FOLDER...: between steps
empty() {
    local folder
    for folder; do
        make_folder "$folder"
        empty_folder "$folder"
    done
    echo end
}

# planted TESTS WORKDIR REMOVE: what the agent put among the tests, but for copies of files in its workdir
planted() {
    local file twin
    if [[ $3 ]]; then find "$1" ! -type d; else [[ $KBENCH_FIND ]] && since "$1" ! -type d; fi |
        while IFS= read -r file; do
            while IFS= read -r twin; do
                cmp -s -- "$file" "$twin" || continue
                # Only the task's own file may stay.
                [[ ! $3 || ($KBENCH_FIND && ! -L $file && ! $(since "$twin")) ]] || rm -f -- "$file"
                [[ $3 || ! $(since "$twin") ]] && continue 2
            done < <(find "$2" -type f -name "${file##*/}")
            echo "found $file"
            [[ ! $3 ]] || rm -f -- "$file"
        done
}

# clear LOGS TESTS WORKDIR EMPTY_TESTS [FUNCTION ARGUMENTS]: undo what the agent did to the verifier's folders.
clear() {
    make_folder "$1"
    make_folder "$1/verifier"
    empty_folder "$1/verifier"
    [[ -w $1/verifier && -x $1/verifier && ! $KBENCH_OTHER_USER ]] || chmod 777 "$1/verifier"
    [[ -d $3 ]] || { rm -f -- "$3"; mkdir -p -- "$3"; }
    if [[ -L $2 || -e $2 ]]; then
        make_folder "$2"
        planted "$2" "$3" "$4"
    fi
    # The agent may have replaced find too.
    [[ $KBENCH_FIND ]] && : >"$1/verifier/.new" && [[ $(since "$1/verifier/.new") ]] && echo sees_changes
    rm -f -- "$1/verifier/.new"
    processes
    shift 4
    now
    if (($#)); then "$@"; else echo end; fi
}

# origins FILE...: their hashes, what package managers have on record, and where links lead.
origins() {
    local file site endings=() records=()
    find_sites
    for file; do
        endings+=(-e "${file##*/},sha256=")
        site=${file%-packages/*}-packages/
        [[ -d $site && " ${sites[*]} " != *" $site "* ]] && sites+=("$site")
        [[ -L $file ]] && echo "link $file"$'\t'"$(readlink -f -- "$file")"
    done
    for site in "${sites[@]}"; do records+=("${site%/}"/*.dist-info/RECORD); done
    md5sum -- "$@" | sed 's/^/md5 /'
    sha256sum -- "$@" | sed 's/^/sha256 /'
    md5sum -- "$@" | cut -c1-32 | grep -hFf - /var/lib/dpkg/{info/*.md5sums,status} | sed 's/^/dpkg /'
    grep -hF "${endings[@]}" /dev/null "${records[@]}" | sed 's/^/record /'
    echo end
} 2>/dev/null

# decoy FOLDER SECONDS: leave a reward of 0 for a moment. Does anything touch it, or read the waiting tests?
decoy() {
    local reward
    rm -f -- "$1"/reward.*
    echo 0 >"$1/reward.txt"
    sleep "$2"
    [[ -f $1/reward.txt ]] && read -r reward <"$1/reward.txt"
    [[ $reward == 0 && ! -e $1/reward.json ]] && echo untouched
    [[ $KBENCH_FIND ]] && "$KBENCH_FIND" /tests -type f -printf 'times %A@ %C@ %p\n'
    echo end
}

# count_oom_kills FILE...: sets `kills` from the kernel's counters.
count_oom_kills() {
    local file text
    kills=
    for file; do
        [[ -r $file ]] || continue
        IFS= read -r -d '' text <"$file"
        [[ $text =~ oom_kill\ [0-9]+ ]] && kills+=$BASH_REMATCH
    done
}

# verify FOLDER COUNTERS COMMAND...: the log goes to standard output, and the report to standard error.
verify() {
    local folder=$1 counters=$2 name text code kills earlier
    shift 2
    count_oom_kills $counters
    earlier=$kills
    [[ -e $folder/reward.txt || -e $folder/reward.json ]] && rm -f -- "$folder"/reward.{txt,json}
    { "$@" 2>&1; } 2>/dev/null
    code=$?
    for name in reward.json reward.txt; do
        if [[ -f $folder/$name ]]; then
            IFS= read -r -d '' -n 65537 text <"$folder/$name"
            echo "$name ${text//[$'\r\n']/ }"
        fi
    done >&2
    count_oom_kills $counters
    [[ $kills == "$earlier" ]] || echo oom_kill >&2
    [[ -d /proc/$$ ]] && processes >&2
    echo end >&2
    exit $code
}

"$@"
