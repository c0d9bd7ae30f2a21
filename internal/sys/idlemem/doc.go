// Package idlemem keeps a long-running process small while it is idle.
//
// Such a process gives its unused heap back to the system, and unmaps the pages of its binary. Most of those pages
// were needed only at the start, or were mapped merely because they lie next to a page that was needed. They stay in
// the kernel's page cache, from which the process maps them again when it uses them.
package idlemem
