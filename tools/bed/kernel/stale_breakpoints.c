/*
 * Keeps a guest's kernel from panicking on a breakpoint that is no longer there.
 *
 * The kernel patches its own text at any time, behind a breakpoint that it then overwrites. QEMU
 * drops its translation of that text just before the last store, so another emulated CPU can
 * translate the breakpoint again and keep it. QEMU 7.2 and 10.0 both do.
 */
#include <linux/kdebug.h>
#include <linux/module.h>

#include <asm/special_insns.h>
#include <asm/text-patching.h>

/* The next patch may have put a breakpoint back. Only a real one is found there time after time. */
#define MAX_FOUND_IN_A_ROW 100
static unsigned int found_in_a_row;

/* A store that changes nothing, and so can race with a patch. Interrupts are off. */
static void drop_translation(u8 *text)
{
    unsigned long cr0 = native_read_cr0();

    asm volatile("mov %1, %%cr0; lock orb $0, %0; mov %2, %%cr0"
                 : "+m"(*text)
                 : "r"(cr0 & ~X86_CR0_WP), "r"(cr0)
                 : "cc", "memory");
}

/* Hears of the breakpoints that no patch in progress has claimed. */
static int retry(struct notifier_block *block, unsigned long event, void *data)
{
    struct pt_regs *regs = ((struct die_args *)data)->regs;

    if (event != DIE_INT3 || user_mode(regs))
        return NOTIFY_DONE;

    u8 *text = (u8 *)regs->ip - INT3_INSN_SIZE;
    found_in_a_row = READ_ONCE(*text) == INT3_INSN_OPCODE ? found_in_a_row + 1 : 0;
    if (found_in_a_row > MAX_FOUND_IN_A_ROW)
        return NOTIFY_DONE;

    drop_translation(text);
    regs->ip = (unsigned long)text;
    return NOTIFY_STOP;
}

static struct notifier_block notifier = {.notifier_call = retry};

static int __init start(void)
{
    return register_die_notifier(&notifier);
}
module_init(start);

MODULE_DESCRIPTION("Runs an instruction again after a stale breakpoint");
MODULE_LICENSE("Dual BSD/GPL");
