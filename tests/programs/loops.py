import tensorflow as tf


@tf.function
def search(xs, limit):
    total = tf.constant(0)
    for x in xs:
        if x < 0:
            continue
        if x > 100:
            break
        total += x
    n = tf.constant(0)
    while n < limit:
        n += 1
        for k in tf.range(n):
            if total + k > 12:
                total = total * 10 + k
                break
        if total > 100:
            break
    return total


@tf.function
def unrolled(x):
    powers = []
    for power in (1, 2, 3):
        term = x**power
        powers.append(term)
    count = 0
    while count < 2:
        count += 1
    for index, name in enumerate("ab"):
        if index == 0:
            continue
        if name == "c":
            return x
    del powers[0]
    return tf.add_n(powers)


result = [search(tf.constant(xs), tf.constant(3)) for xs in ([1, -2, 3], [11, 200, 5], [-1, -1, -1])]
result.append(unrolled(tf.constant(2.0)))
